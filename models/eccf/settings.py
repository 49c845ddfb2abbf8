"""ECCF's settings. Its hyperparameters were not available, so the defaults come from ConceptFlow, which it extends."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bench.nn.generator import GeneratorSettings


class ECCFSettings(GeneratorSettings):
    learning_rate: PositiveFloat = 1e-4
    batch_size: PositiveInt = 30
    reply_learning_rate: PositiveFloat = 1e-4
    reply_batch_size: PositiveInt = 30
    clip: NonNegativeFloat = 5.0

    word_width: PositiveInt = 300
    node_width: PositiveInt = 100
    width: PositiveInt = 512
    """Hidden size of the encoder and decoder GRUs."""
    layers: PositiveInt = 2
    graph_layers: PositiveInt = 3
    heads: PositiveInt = 4
    flows: NonNegativeInt = 5
    """Maximum number of outgoing flow edges per topic. With 0, the commonsense graph is unchanged."""
    subgraph_nodes: int = Field(200, ge=2)

    multiples = {"node_width": "heads"}
