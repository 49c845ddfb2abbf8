"""SGTA's settings. The model's documentation page lists those that the paper does not specify."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from .._latent_topic_selection import LatentTopicSettings


class SGTASettings(LatentTopicSettings):
    width: PositiveInt = 768
    blocks: PositiveInt = 2
    learning_rate: PositiveFloat = 1e-5
    batch_size: PositiveInt = 16

    path_topics: PositiveInt = 20
    """n: the maximum number of most recent path topics in the input."""
    count_power: PositiveFloat = 1.0
    """β in Eq. 8."""
    gaussian_rate: PositiveFloat = 1.0
    """γ in Eq. 9."""
    neighbours: PositiveInt = 10
    """m in Eq. 11."""
    rank_weight: NonNegativeFloat = 1e-3
    """δ in Eq. 15."""

    identity_start: bool = False
    """Initialise weights to the identity, which favours repeating an input topic. This is not in the paper."""

    global_counts: bool = True
    positions: bool = True
    skew_normal: bool = True
    location: bool = True
    covariance: bool = True
    shape: bool = True

    reply_layers: PositiveInt = 4
    """Number of layers in the reply encoder, and in the reply decoder."""
    reply_heads: PositiveInt = 8
    reply_learning_rate: PositiveFloat = 1e-5
    reply_batch_size: PositiveInt = 16

    multiples = {"width": "reply_heads"}
