"""Proposal distributions over the next topic. Their mixture selects the candidates."""

import numpy as np

from .counts import CONDITIONING_BAGS, CountStatistics
from .matrices import normalize_rows
from .sparse_features import QueryMatrices
from .topic_features import TopicFeatures

COPY_PROPOSAL_BAGS = ("target", "turn1", "turn2", "recency", "mentions1", "persona", "unused")
"""The bags that are used directly as proposal distributions."""

NamedArrays = dict[str, np.ndarray]


def compute_proposals(
    query_matrices: QueryMatrices, counts: CountStatistics, topic_features: TopicFeatures
) -> NamedArrays:
    """Return the proposal distributions by name, each of shape `[queries, topics]`.

    A row sums to less than 1 if the proposal has little or no evidence for that query.
    """
    raw_bags = query_matrices.topic_bags | query_matrices.context_bags
    bags = {name: normalize_rows(raw_bags[name]) for name in {*CONDITIONING_BAGS, *COPY_PROPOSAL_BAGS}}
    latest_bag, target_bag = bags["latest"], bags["target"]
    distributions = {
        f"conditional_{name}": (bags[name] @ table).toarray() for name, table in counts.conditionals.items()
    }
    distributions |= {f"copy_{name}": bags[name].toarray() for name in COPY_PROPOSAL_BAGS}
    distributions["prior"] = np.tile(counts.prior, (latest_bag.shape[0], 1))
    distributions["forward"] = (latest_bag @ counts.forward_transitions).toarray()
    distributions["latest_hop1"] = (latest_bag @ counts.undirected_transitions).toarray()
    distributions["latest_hop2"] = np.ascontiguousarray(distributions["latest_hop1"] @ counts.undirected_transitions)
    distributions["path_cooccurrence"] = (bags["recency"] @ counts.turn_cooccurrence).toarray()
    distributions["persona_cooccurrence"] = (bags["unused"] @ counts.turn_cooccurrence).toarray()
    distributions["after_similar"] = (
        normalize_rows(latest_bag @ topic_features.similarity) @ counts.conditionals["latest"]
    ).toarray()
    distributions["similar"] = normalize_rows(bags["mentions1"] @ topic_features.similarity).toarray()
    distributions["graph_neighbors"] = normalize_rows(
        (bags["mentions1"] @ topic_features.adjacency)[:, : latest_bag.shape[1]]
    ).toarray()
    distributions["to_target"] = (target_bag @ counts.backward_transitions).toarray()
    distributions["target_hop1"] = (target_bag @ counts.undirected_transitions).toarray()
    distributions["target_hop2"] = np.ascontiguousarray(distributions["target_hop1"] @ counts.undirected_transitions)
    # The probability that a random walk from the latest topic to the target passes through each topic.
    target_likelihood = (distributions["target_hop1"] + 0.5 * distributions["target_hop2"]) / counts.prior + 0.1
    bridge_scores = (
        distributions["latest_hop1"] + 0.3 * distributions["latest_hop2"] + 0.1 * counts.prior
    ) * target_likelihood
    distributions["bridge"] = bridge_scores / bridge_scores.sum(1, keepdims=True)
    return distributions


def fit_mixture_weights(probabilities: np.ndarray) -> np.ndarray:
    """Return the mixture weights, of shape `[proposals]`, fitted by expectation-maximization.

    `probabilities` has shape `[labels, proposals]`, and holds the probability of each label under each proposal.
    """
    weights = np.ones(probabilities.shape[1])
    for _ in range(30):
        joint_probabilities = probabilities * weights
        # A pseudocount of 2 keeps the weight of every proposal positive.
        weights = (joint_probabilities / joint_probabilities.sum(1, keepdims=True)).sum(0) + 2
    return (weights / weights.sum()).astype(np.float32)
