"""Tests of SGTA's equations against reference implementations, of its sampler's moments, and of its ablations."""

import math
from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn import functional

from bench.errors import BenchError
from bench.model import RunContext
from bench.models.sgta import SGTA, skew_normal
from bench.models.sgta.counts import Cooccurrence, PairTables
from bench.models.sgta.network import compute_rank_loss
from bench.nn.batching import Ragged, make_batch
from bench.testing import ModelFixture
from tests.models.tiny_data import build_tiny_data, make_dialogue, train_tiny_model

PSI = torch.tensor([[[1, 0.5, 0.2], [0.5, 1, -0.3], [0.2, -0.3, 1]]])
ALPHA = torch.tensor([2, -1, 0.5])


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(SGTA)


@pytest.fixture(scope="module")
def model_factory(fixture):
    """A factory of untrained models. Its seed is fixed, so ablations with equal architectures have equal weights."""
    data = fixture.build_training_data()
    vectors = functional.normalize(torch.randn(len(data.topics), 32, generator=torch.Generator().manual_seed(0)))

    class StubEncoder:
        def embed_words(self, words, width):
            return vectors

    def build_model(ablation=None, **overrides):
        torch.manual_seed(0)
        model = SGTA(fixture.build_settings(dropout=0.0, **SGTA.ablations.get(ablation, {}), **overrides), RunContext())
        model.load_pretrained_encoder = lambda data: StubEncoder()
        model.network = model.build(data).eval()
        return model

    return build_model


@pytest.fixture(scope="module")
def query(fixture):
    """A query whose four path topics and target all co-occur in one training dialogue."""
    training_paths = fixture.build_training_data().train.paths
    *path, target = next(list(dict.fromkeys(path))[:5] for path in training_paths if len(set(path)) >= 5)
    return replace(fixture.build_queries()[-1], turn_topics=(tuple(path),), target=(target,))


def encode_batch(model, *queries):
    return next(model.iter_batches({**model.encode_network_inputs(queries), "labels": Ragged([(0,)] * len(queries))}))


def predict_scores(model, query):
    return model.predict([query]).scores[0]


def get_logits_module_and_inputs(model, query):
    """Return the attention logits module of the first block, and its arguments (queries, states, batch)."""
    states = torch.randn(1, 5, 32, generator=torch.Generator().manual_seed(1))
    return model.network.blocks[0].logits, (states, states, encode_batch(model, query))


def compute_training_loss(model, batch):
    torch.manual_seed(0)
    return model.network.train().compute_loss(batch).item()


@pytest.mark.parametrize("correlation", [PSI, None])
def test_sample_moments_and_mean_match_density_of_equation_3(correlation):
    torch.manual_seed(0)
    location, scale = torch.tensor([1.0, -2.0, 0.0]), torch.tensor([1.0, 0.5, 2.0])
    psi = torch.eye(3) if correlation is None else PSI[0]
    # Importance sampling: normal samples, each weighted by the skewing factor of the density.
    normal_samples = torch.distributions.MultivariateNormal(torch.zeros(3), psi).sample((400_000,))
    weights, points = torch.special.ndtr(normal_samples @ ALPHA), location + scale * normal_samples
    expected_mean = weights @ points / weights.sum()
    samples = skew_normal.draw_sample(location, scale.expand(1, 400_000, 3), ALPHA.view(1, 1, 3), correlation)[0]
    actual_mean = skew_normal.compute_mean(location, scale, ALPHA.view(1, 1, 3), correlation)[0, 0]
    torch.testing.assert_close(actual_mean, expected_mean, atol=0.015, rtol=0)
    torch.testing.assert_close(samples.mean(0), expected_mean, atol=0.015, rtol=0)
    torch.testing.assert_close(samples.T.cov(), points.T.cov(aweights=weights), atol=0.01, rtol=0.01)


def test_to_correlation_matrix_accepts_any_symmetric_kernel():
    torch.manual_seed(0)
    noise = torch.randn(6, 6)
    kernels = torch.stack([(noise + noise.T).fill_diagonal_(1), torch.ones(6, 6), torch.zeros(6, 6)])
    psi = skew_normal.to_correlation_matrix(kernels, torch.arange(6).expand(3, 6) >= 2)
    torch.testing.assert_close(psi.diagonal(dim1=1, dim2=2), torch.ones(3, 6))
    torch.testing.assert_close(psi[:, :2], torch.eye(6)[:2].expand(3, 2, 6))
    assert torch.linalg.cholesky_ex(psi).info.tolist() == [0, 0, 0]


def test_to_correlation_matrix_only_rescales_positive_definite_kernel():
    torch.testing.assert_close(skew_normal.to_correlation_matrix(3 * PSI, torch.ones(1, 3, dtype=torch.bool)), PSI)


@pytest.mark.parametrize("size", [1, 22, 100])
def test_min_eigenvalue_error_is_within_tolerance(size):
    torch.manual_seed(0)
    noise, ones = torch.rand(size, size), torch.ones(size, size)
    near_singular = [ones + noise_scale * (noise + noise.T) for noise_scale in (0, 1e-6, 1e-5, 1e-4, 1e-2, 1)]
    matrices = torch.stack([torch.eye(size), *near_singular])
    expected = torch.linalg.eigvalsh(matrices.double())[:, :1, None].float()
    tolerance = skew_normal.MIN_EIGENVALUE / 5
    torch.testing.assert_close(skew_normal.compute_min_eigenvalues(matrices), expected, rtol=0, atol=tolerance)


def compute_reference_ratios(sequence, pair_counts, topic_count, neighbour_count):
    """Return the ratios of Eqs. 11 and 12 between the last position of `sequence` and every position."""

    def compute_pair_weight(position, topic):
        if sequence[position] != topic:
            return pair_counts[sequence[position], topic]
        return sum(pair_counts[topic, other] for other in sequence) / max(len(sequence) - 1, 1)

    weight_sums = []
    for position, topic in enumerate(sequence):
        neighbours = sorted(set(range(topic_count)) - {topic}, key=lambda other: (-pair_counts[topic, other], other))
        intermediate_topics = [*sequence, *neighbours[:neighbour_count]]
        weight_sums.append(
            sum(compute_pair_weight(position, other) * compute_pair_weight(-1, other) for other in intermediate_topics)
        )
    return np.array(weight_sums) / (max(weight_sums) or 1)


def test_pair_tables_match_equations_8_11_and_12():
    rng = np.random.default_rng(0)
    paths = [rng.integers(9, size=rng.integers(5)).tolist() for _ in range(25)]
    sequences = [rng.integers(10, size=rng.integers(1, 7)).tolist() for _ in range(70)]
    topic_counts = Counter(topic for path in paths for topic in set(path))
    pair_counts = Counter(pair for path in paths for pair in permutations(set(path), 2))
    tables = PairTables(Ragged(sequences, pad_left=True), Cooccurrence(paths, 10, 3), 0.8)[np.arange(70)]
    for index, sequence in enumerate(sequences):
        expected = np.zeros((3, 6, 6))
        log_counts, kernel, ratios = expected[:, -len(sequence) :, -len(sequence) :]
        for row, row_topic in enumerate(sequence):
            ratios[row, : row + 1] = compute_reference_ratios(sequence[: row + 1], pair_counts, 10, 3)
            for column, column_topic in enumerate(sequence):
                count = topic_counts[row_topic] if row_topic == column_topic else pair_counts[row_topic, column_topic]
                log_counts[row, column] = math.log1p(count)
                if count:
                    marginal_product = topic_counts[row_topic] * topic_counts[column_topic] / 25**2
                    kernel[row, column] = max(0, math.log((count / 25) ** 0.8 / marginal_product))
        np.testing.assert_allclose([table[index] for table in tables.values()], expected, rtol=1e-3, atol=1e-5)


def test_pair_tables_subtract_excluded_path():
    rng = np.random.default_rng(0)
    paths = [rng.integers(9, size=rng.integers(1, 6)).tolist() for _ in range(12)]
    sequences = [[9, *path[:3]] for path in paths]
    actual = PairTables(Ragged(sequences, pad_left=True), Cooccurrence(paths, 10, 2), 0.8, paths)
    for index, sequence in enumerate(sequences):
        remaining_counts = Cooccurrence(paths[:index] + paths[index + 1 :], 10, 2)
        expected = PairTables(Ragged([sequence], pad_left=True), remaining_counts, 0.8)
        np.testing.assert_equal(actual[np.array([index])], expected[np.arange(1)])


def test_topic_and_reply_stages_exclude_counts_from_same_dialogue():
    data = build_tiny_data(
        [make_dialogue("ant bee", "cat"), make_dialogue("dog elk", "cat"), make_dialogue("dog elk", "fox")]
    )
    model = train_tiny_model(SGTA, data, "reply", max_steps=1, reply_max_steps=1)
    for stage in (model.build_topic_stage(data), model.build_reply_stage(data)):
        log_counts = stage.columns["pair"][np.arange(3)]["_log_counts"][:, 0, 1]
        np.testing.assert_allclose(np.expm1(log_counts), [0, 1, 1], atol=1e-3, err_msg=f"stage={stage.name}")


@pytest.mark.parametrize("column_name", ["pair_kernel", "pair_ratios"])
def test_scores_depend_on_pair_tables_in_evaluation_mode(model_factory, query, column_name):
    model = model_factory()
    batch = encode_batch(model, query)
    zeroed_batch = batch | {column_name: 0 * batch[column_name]}
    assert not torch.allclose(model.network(batch), model.network(zeroed_batch), atol=1e-4)


@pytest.mark.parametrize("identity_start", [False, True])
def test_untrained_network_repeats_path_topic_only_with_identity_start(model_factory, query, identity_start):
    model = model_factory(identity_start=identity_start)
    queries = [replace(query, turn_topics=((topic,),), target=()) for topic in range(60)]
    repeat_rate = np.mean(model.predict(queries).scores.argmax(1) == np.arange(60))
    assert repeat_rate > 0.25 if identity_start else repeat_rate < 0.1


def test_sparse_counts_support_one_million_topics():
    counts = Cooccurrence([(5, 999_999), (5, 7, 999_999)], 1_000_000, 10)
    tables = PairTables(Ragged([(999_999, 5)], pad_left=True), counts, 1.0)[np.arange(1)]
    np.testing.assert_allclose(tables["_log_counts"], np.full((1, 2, 2), math.log(3)), rtol=1e-3)


def test_rank_loss_matches_listnet():
    counts, mask = torch.tensor([[[9.0, 3, 0], [3, 9, 1], [0, 1, 9]]]), torch.ones(1, 3, dtype=torch.bool)
    row_losses = [
        functional.cross_entropy(PSI[0, row, columns], counts[0, row, columns].log1p().softmax(0))
        for row, columns in enumerate([[1, 2], [0, 2], [0, 1]])
    ]
    assert compute_rank_loss(PSI, counts.log1p(), mask).item() == pytest.approx(np.mean(row_losses), abs=1e-6)
    assert compute_rank_loss(PSI, counts, torch.tensor([[False, True, True]])).item() == 0


def test_encode_prepends_target_and_uses_descending_positions(model_factory, query):
    model = model_factory(path_topics=3)
    queries = replace(query, turn_topics=((1, 2), (3, 4)), target=(8, 9)), replace(query, turn_topics=())
    batch = encode_batch(model, *queries)
    assert batch["sequence"].tolist() == [[8, 9, 2, 3, 4], [-1, -1, -1, query.target[0], model.start_topic]]
    assert batch["positions"].tolist() == [[1, 0, 4, 3, 2], [-1, -1, -1, 0, 2]]


def test_scores_depend_only_on_path_and_target(model_factory, query):
    model = model_factory()
    expected = predict_scores(model, query)
    assert np.array_equal(predict_scores(model, replace(query, history=(), personas=(), user=None)), expected)
    assert not np.allclose(predict_scores(model, replace(query, target=())), expected)


@pytest.mark.parametrize("use_autocast", [False, True])
def test_loss_has_gradient_for_every_parameter(model_factory, query, fixture, use_autocast):
    model = model_factory(rank_weight=0.0, copy_head=True)
    model.network.copy_head.enabled = True
    with torch.autocast("cpu", torch.bfloat16, use_autocast):
        loss = model.network.train().compute_loss(encode_batch(model, query, *fixture.build_edge_case_queries()))
    loss.backward()
    for name, parameter in model.network.named_parameters():
        assert 0 < parameter.grad.abs().sum() < math.inf, name


def test_distribution_parameters_match_equations_6_7_and_13(model_factory, query):
    logits_module, (states, _, batch) = get_logits_module_and_inputs(model_factory(), query)
    positions = torch.arange(5)
    location, scale, shape = (
        alignment.query(states[0]) @ alignment.key(states[0]).T / math.sqrt(32)
        for alignment in (logits_module.location, logits_module.scale, logits_module.shape)
    )
    shape = functional.leaky_relu(shape * (positions[:, None] - positions).abs()) * batch["pair_ratios"][0]
    expected = [functional.leaky_relu(location), functional.softplus(scale) + 1e-4, shape]
    actual = [parameter[0] for parameter in logits_module.compute_parameters(states, states, batch)]
    torch.testing.assert_close(actual, expected)


def test_hybrid_kernel_matches_equations_8_to_10(model_factory, query):
    logits_module, (states, _, batch) = get_logits_module_and_inputs(model_factory(gaussian_rate=0.7), query)
    correlation, unit_states = logits_module.correlation, states[0] / states[0].norm(dim=1, keepdim=True)
    topic_kernel = (-0.7 * torch.cdist(unit_states, unit_states) ** 2).exp() + unit_states @ unit_states.T
    weight = functional.softplus(correlation.strength) * correlation.gate(states[0, -1]).sigmoid()
    torch.testing.assert_close(correlation.compute_kernel(states, batch), batch["pair_kernel"] + weight * topic_kernel)


def test_sampler_uses_float32_under_autocast(model_factory, query):
    logits_module, inputs = get_logits_module_and_inputs(model_factory(), query)
    with torch.autocast("cpu", torch.bfloat16):
        assert [output.dtype for output in logits_module.train()(*inputs)] == [torch.float32] * 2


@pytest.mark.parametrize(("ablation", "zeroed_index"), [("no-location", 0), ("no-shape", 2)])
def test_ablation_zeroes_one_distribution_parameter(model_factory, query, ablation, zeroed_index):
    def compute_parameters(model):
        logits_module, inputs = get_logits_module_and_inputs(model, query)
        return logits_module.compute_parameters(*inputs)

    parameter_pairs = zip(compute_parameters(model_factory()), compute_parameters(model_factory(ablation)), strict=True)
    for index, (original, ablated) in enumerate(parameter_pairs):
        assert original.any()
        assert torch.equal(ablated, torch.zeros_like(original) if index == zeroed_index else original)


@pytest.mark.parametrize("ablation", [None, "no-covariance"])
def test_no_covariance_ablation_samples_uncorrelated_noise(model_factory, query, ablation):
    logits_module, inputs = get_logits_module_and_inputs(model_factory(ablation), query)
    torch.manual_seed(0)
    actual = logits_module.train()(*inputs)[0]
    torch.manual_seed(0)
    uncorrelated_sample = skew_normal.draw_sample(*logits_module.compute_parameters(*inputs), None)
    assert torch.equal(actual, uncorrelated_sample) == bool(ablation)


def test_no_covariance_ablation_retains_rank_loss(model_factory, query):
    models = [model_factory("no-covariance", rank_weight=rank_weight) for rank_weight in (0.0, 1.0)]
    base_loss, total_loss = (compute_training_loss(model, encode_batch(model, query)) for model in models)
    assert total_loss > base_loss + 0.5


def test_no_msn_ablation_uses_dot_product_attention(model_factory, query):
    logits_module, (states, _, batch) = get_logits_module_and_inputs(model_factory("no-msn"), query)
    expected = logits_module.query(states) @ logits_module.key(states).mT / math.sqrt(32)
    torch.testing.assert_close(logits_module.train()(states, states, batch)[0], expected)


def test_no_global_ablation_clears_counts_and_preserves_mean_ratio(model_factory, fixture):
    data, ratios = fixture.build_training_data(), []
    examples = data.train.topic_examples
    for model in (model_factory(), model_factory("no-global")):
        batch = make_batch(model.encode_examples(examples, data), np.arange(len(examples)), "cpu")
        mask = batch["sequence"] >= 0
        ratios.append(batch["pair_ratios"][(mask.unsqueeze(1) & mask.unsqueeze(2)).tril(-1)])
    assert not batch["pair_kernel"].any()
    assert not batch["pair_log_counts"].any()
    assert ratios[1].unique().item() == pytest.approx(ratios[0].mean().item(), abs=1e-3)
    weighted_model = model_factory("no-global", rank_weight=1.0)
    assert compute_training_loss(model, batch) == compute_training_loss(weighted_model, batch)


@pytest.mark.parametrize("ablation", [None, "no-intra-position"])
def test_no_intra_position_ablation_is_invariant_to_path_order(model_factory, query, ablation):
    first, second, third, last = query.path
    permuted_query = replace(query, turn_topics=((third, second, first, last),))
    # With `blocks` > 1, the causal mask would encode the order.
    model = model_factory(ablation, blocks=1)
    assert np.allclose(predict_scores(model, query), predict_scores(model, permuted_query), atol=1e-5) == bool(ablation)


def test_no_sequence_ablation_encodes_only_target_and_last_topic(model_factory, query):
    assert encode_batch(model_factory("no-sequence"), query)["sequence"].tolist() == [[*query.target, query.path[-1]]]


def test_settings_reject_width_not_divisible_by_reply_heads():
    with pytest.raises(BenchError, match="multiple of reply_heads"):
        SGTA.build_settings("paper", {"width": 100})
