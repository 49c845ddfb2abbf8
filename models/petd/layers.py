"""The scoring function, threshold and layer constructors that PETD's modules have in common.

Layers are initialised randomly. With `identity_start` they initially pass their input through, as each one documents.
"""

import torch
from torch import Tensor, nn

from bench.nn.functions import build_mlp
from bench.nn.transformer import Transformer, TransformerLayer

from .settings import PETDSettings


def build_passthrough_mlp(
    settings: PETDSettings, input_count: int = 1, identity_index: int = 0, gain: float = 1.0
) -> nn.Sequential:
    """Return an MLP from `input_count` concatenated vectors to one vector.

    With `settings.identity_start`, it initially outputs `gain` times the vector at `identity_index`: half of its hidden
    units compute x = ReLU(x) - ReLU(-x).
    """
    width = settings.width
    layers = build_mlp(input_count * width, 4 * width, width, settings.dropout)
    if not settings.identity_start:
        return layers
    first_layer, last_layer = (layer for layer in layers if isinstance(layer, nn.Linear))
    signed_identity = torch.cat([torch.eye(width), -torch.eye(width)])
    with torch.no_grad():
        for parameter in (first_layer.weight[: 2 * width], first_layer.bias, last_layer.weight, last_layer.bias):
            parameter.zero_()
        first_layer.weight[: 2 * width, identity_index * width : (identity_index + 1) * width] = signed_identity
        last_layer.weight[:, : 2 * width] = gain * signed_identity.T
    return layers


def build_path_encoder(settings: PETDSettings) -> Transformer:
    """Return a Transformer encoder with `settings.path_layers` layers.

    With `settings.identity_start`, the value and output projections are the identity and the feed-forward output is
    zero, so each layer initially adds only the attended states.
    """
    encoder = Transformer(settings.width, settings.path_layers, settings.heads, settings.dropout)
    if not settings.identity_start:
        return encoder
    for layer in encoder.layers:
        assert isinstance(layer, TransformerLayer)
        nn.init.eye_(layer.attention.key_value.weight[settings.width :])
        nn.init.eye_(layer.attention.output.weight)
        for parameter in (layer.attention.output.bias, *layer.feed_forward[-1].parameters()):
            nn.init.zeros_(parameter)
    return encoder


def compute_scores(queries: Tensor, embeddings: Tensor) -> Tensor:
    """Return the dot products of Eq. 5 divided by √width, `[..., queries, embeddings]`, in float32."""
    return (queries * queries.shape[-1] ** -0.5 @ embeddings.mT).float()


def build_identity_linear(width: int) -> nn.Linear:
    """Return a trainable linear layer without bias, initialised to the identity regardless of `identity_start`."""
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def build_square_linear(settings: PETDSettings) -> nn.Linear:
    """Return the W of Eqs. 3 and 11, initialised to the identity if `settings.identity_start` is true."""
    return (
        build_identity_linear(settings.width)
        if settings.identity_start
        else nn.Linear(settings.width, settings.width, False)
    )


def apply_straight_through(mask: Tensor, scores: Tensor) -> Tensor:
    """Return Eq. 6's `mask` as floats of the same shape, with the gradient of `sigmoid(scores)`.

    Without this straight-through estimator, a masked persona would get no gradient and could not be selected again.
    """
    probabilities = scores.sigmoid()
    return mask + (probabilities - probabilities.detach())
