"""PETD's settings. The defaults are the paper's values where it specifies them."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from bench.nn.generator import GeneratorSettings


class PETDSettings(GeneratorSettings):
    width: PositiveInt = 768
    heads: PositiveInt = 12
    context_layers: PositiveInt = 6
    path_layers: PositiveInt = 2
    """Number of layers in each of the two path encoders."""
    decoder_layers: PositiveInt = 12
    frozen_context: bool = False
    """In a topic run, encode the context from one frozen BERT vector per utterance instead of from its tokens."""
    persona_topics: PositiveInt = 10
    """The paper's k: the number of global topics per persona."""

    pooling: Literal["latest", "mean"] = "latest"
    """How Eqs. 9 and 13 pool the path: its latest entry beside the mean of the target's, or the mean of all entries."""
    identity_start: bool = False
    """Initialise layers to the identity, which favours path topics and topics near a persona. Not in the paper."""

    personas: bool = True
    expansion: Literal["personas", "similarity", "co-occurrence", "none"] = "personas"
    """The method that selects the global topics."""
    selection: Literal["learned", "all", "random"] = "learned"
    auxiliary: Literal["contrastive", "positive", "none"] = "contrastive"

    learning_rate: PositiveFloat = 1e-4
    batch_size: PositiveInt = 80
    reply_learning_rate: PositiveFloat = 1e-4
    reply_batch_size: PositiveInt = 80
    patience: PositiveInt = 10
    weight_decay: NonNegativeFloat = 1e-6

    multiples = {"width": "heads"}
