"""CG-nAR's settings. The defaults are those of the authors' code."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from bench.nn.reply_model import ReplySettings

PEAK_LEARNING_RATE = 1.118e-5
"""The maximum of the authors' schedule, 1e-3 · min(t^-0.5, t · 8000^-1.5)."""


class CGNARSettings(ReplySettings):
    learning_rate: PositiveFloat = PEAK_LEARNING_RATE
    reply_learning_rate: PositiveFloat = PEAK_LEARNING_RATE
    warmup_steps: PositiveInt = 8000
    """Number of steps of linear learning rate warm-up. The rates then decay with the step's inverse square root."""
    batch_size: PositiveInt = 32
    patience: PositiveInt = 10
    dropout: float = Field(0.2, ge=0, lt=1)
    concept_dropout: float = Field(0.3, ge=0, lt=1)

    width: PositiveInt = 768
    heads: PositiveInt = 8
    feed_forward: PositiveInt = 2048
    utterance_layers: PositiveInt = 6
    context_layers: PositiveInt = 3
    planner_layers: PositiveInt = 2
    decoder_layers: PositiveInt = 6
    utterances: NonNegativeInt = 0
    """Number of most recent utterances that are encoded as text, or 0 for all. The concept flow always uses all."""
    utterance_tokens: PositiveInt = 64

    concept_width: PositiveInt = 128
    graph_hidden: PositiveInt = 1024
    graph_learning_rate: PositiveFloat = 1e-2
    graph_steps: NonNegativeInt = 0
    """Maximum number of training steps of the graph auto-encoder, or 0 for no limit."""
    tails: PositiveInt = 50
    """Number of a head's neighbours that are sampled in a training step. Prediction uses all neighbours."""
    shortest_plan: PositiveInt = 2
    """Minimum plan length. It is reduced to the median label count of a training turn if that is smaller."""
    longest_plan: PositiveInt = 5
    """Maximum plan length."""

    reply_tokens: PositiveInt = 50
    """Maximum reply length in tokens, in training and decoding."""
    rounds: PositiveInt = 10
    """Maximum number of insertion rounds in decoding."""
    least_length: float = Field(0.8, ge=0, le=1)
    """Minimum ratio of reply length to reference length on validation. The empty-gap penalty is calibrated to it."""
    temperature: PositiveFloat = 2.0
    """Temperature of a gap's soft label. A lower value gives more weight to the middle of the missing span."""
    canvases: PositiveInt = 1
    """Number of partial replies that a training step samples per reply. They share one encoding of the context."""

    multiples = {"width": "heads"}
