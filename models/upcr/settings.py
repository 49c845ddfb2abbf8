"""UPCR's settings. The defaults are those of the released code."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bench.nn.generator import GeneratorSettings

PEAK_LEARNING_RATE = 0.5 / (512 * 2000) ** 0.5
"""The maximum of the released schedule, 0.5 / sqrt(512) * min(t^-0.5, t * 2000^-1.5)."""


class UPCRSettings(GeneratorSettings):
    width: PositiveInt = 768
    reply_width: PositiveInt = 512
    heads: PositiveInt = 8
    text_layers: PositiveInt = 6
    """Number of layers in the topic network's context encoder."""
    topic_layers: PositiveInt = 3
    """Number of layers in every topic encoder, user encoder and topic decoder."""
    reply_layers: PositiveInt = 6
    """Number of layers in the reply generator's context encoder, and in its decoder."""

    long_term: NonNegativeInt = 10
    """The length of the long-term preference. 0 disables it."""
    short_term: NonNegativeInt = 5
    """The length of the short-term preference. 0 disables it."""
    kl_weight: NonNegativeFloat = 0.5
    entropy_weight: NonNegativeFloat = 0.005
    diversity_weight: NonNegativeFloat = 0.005

    context_tokens: PositiveInt = 150
    path_topics: PositiveInt = 10
    dialogue_topics: PositiveInt = 20
    """Maximum number of a training dialogue's last topics in the input of the long-term posterior."""
    neighbours: NonNegativeInt = 150
    turn_topics: PositiveInt = 5
    """Maximum number of topics that the policy decodes."""

    learning_rate: PositiveFloat = PEAK_LEARNING_RATE
    reply_learning_rate: PositiveFloat = PEAK_LEARNING_RATE
    warmup: PositiveInt = 2000
    """The step at which each learning rate peaks. It then decays with the inverse square root of the step."""
    reply_batch_size: PositiveInt = 64
    patience: PositiveInt = 5

    multiples = {"width": "heads", "reply_width": "heads"}
