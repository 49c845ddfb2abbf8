"""CKC's settings."""

from pydantic import NonNegativeFloat, PositiveInt

from .._retrieval import RetrievalSettings


class CKCSettings(RetrievalSettings):
    concepts: bool = True
    """Whether to encode the graph nodes that the text mentions."""
    least_weight: NonNegativeFloat = 1.0
    """Minimum edge weight. Graph edges with a lower weight are dropped."""
    keyword_weight: NonNegativeFloat = 0.01
    """λ: the weight of the keyword match in a reply's score."""
    context_tokens: PositiveInt = 220
    """Number of most recent history tokens that the retriever encodes."""
    context_concepts: PositiveInt = 100
    """Number of most recent history concepts that the retriever encodes."""
    batch_size: PositiveInt = 32
    patience: PositiveInt = 2
    clip: NonNegativeFloat = 1.0
    subwords: PositiveInt = 20_000
