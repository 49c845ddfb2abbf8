"""The BERT encoder of one input: its fine-tuned layers, and the cached output of the frozen layers below them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import BenchError
from bench.nn.batching import iter_batches
from bench.nn.pretrained.embedding_cache import load_or_compute_array
from bench.nn.pretrained.encoder import PretrainedEncoder

from .packed import PackedBatch, PackedColumn, supports_packing

MAX_BATCH_TOKENS = 4096


class BertInputEncoder(nn.Module):
    """Encodes a batch of a `PackedColumn` as BERT's pooled output, or as the [CLS] state if there is no pooler."""

    def __init__(self, bert: Any, tuned_layers: int) -> None:
        """Train only the top `tuned_layers` layers of `bert`. With 0, train all layers and the embeddings."""
        super().__init__()
        self.bert, self.uses_packing = bert, supports_packing(bert)
        self.cached_layer_count = 0
        """Number of lower layers that were removed from `bert`. The column must contain their output."""
        frozen_count = bert.config.num_hidden_layers - tuned_layers
        if not tuned_layers or frozen_count <= 0:
            return
        if self.uses_packing:
            self.cached_layer_count = frozen_count
            del bert.embeddings, bert.encoder.layer[:frozen_count]
        else:
            bert.requires_grad_(False)
            for module in filter(None, [*_find_layers(bert)[frozen_count:], getattr(bert, "pooler", None)]):
                module.requires_grad_(True)

    def forward(self, ids: Tensor, coordinates: Tensor, states: Tensor | None) -> Tensor:
        """Return one vector per row of `ids`, `[rows, width]`.

        `coordinates` locates the packed tokens in `ids`. `states` is the cached output of the removed
        layers, `[tokens, width]`, or None if no layer was removed.
        """
        if not self.uses_packing:
            output = self.bert(input_ids=ids.clamp(min=0), attention_mask=ids >= 0)
            return output.get("pooler_output", output.last_hidden_state[:, 0])
        packed_batch, (*lower_layers, last_layer) = PackedBatch(ids, coordinates), self.bert.encoder.layer
        states = packed_batch.run_layers(
            lower_layers, packed_batch.embed_tokens(self.bert) if states is None else states.float()
        )
        return self.bert.pooler(packed_batch.compute_cls_states(last_layer, states).unsqueeze(1))


def load_frozen_states(encoder: PretrainedEncoder, layer_count: int, rows: list[list[int]]) -> np.ndarray:
    """Return the token states of the concatenated `rows` after the first `layer_count` layers, `[tokens, width]`.

    The states are computed on a cache miss. They are float16, which halves the cache size.
    """

    @torch.no_grad()
    def iter_batch_states() -> Iterator[np.ndarray]:
        """Yield the states of each batch of `rows` without padding, `[tokens, width]`."""
        batch_size = max(MAX_BATCH_TOKENS // max(map(len, rows), default=1), 1)
        for batch in iter_batches({"ids": PackedColumn(rows)}, batch_size, encoder.device):
            bert, packed_batch = (
                encoder.get_frozen_network(layer_count),
                PackedBatch(batch["ids"], batch["ids_coordinates"]),
            )
            states = packed_batch.run_layers(bert.encoder.layer, packed_batch.embed_tokens(bert))
            yield states[: packed_batch.mask.sum()].half().cpu().numpy()

    shape = sum(map(len, rows)), encoder.width
    return load_or_compute_array(
        (encoder.revision, layer_count, encoder.device, rows), Path(__file__), shape, np.float16, iter_batch_states
    )


def _find_layers(bert: Any) -> nn.ModuleList:
    """Return the list of Transformer layers in `bert`. Raise `BenchError` if it has no separate module per layer."""
    for module in bert.modules():
        if isinstance(module, nn.ModuleList) and len(module) == bert.config.num_hidden_layers:
            return module
    raise BenchError(
        f"The layers of {bert.name_or_path} share their weights, so none can be frozen. Set tuned_layers=0."
    )
