"""One optimizer step as one replay of a CUDA graph, with a graph for each bucket of batch shapes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bench.nn.batching import Arrays, Batch, get_padding_sides, select_arrays, to_batch
from bench.nn.constant_noise import ConstantNoise
from bench.nn.cuda.capture import CaptureError, are_graphs_enabled, capture_graph, use_capture_stream, warm_up
from bench.nn.padding import ShapeBuckets, get_shapes, pad_arrays
from bench.nn.step import EagerStep

REPLAY_TOLERANCE = 0.03
"""The relative error allowed in a replay's loss and gradient norms. Atomic additions have no fixed order."""
PADDING_TOLERANCE = 2e-3
"""The relative change of the float32 loss that padding may cause."""


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    loss: Tensor


class GraphedStep(EagerStep):
    """Replays verified graphs. If a step cannot be captured or fails verification, all later steps run eagerly.

    An epoch's incomplete batch always runs eagerly, since padding its rows would change a mean over rows.
    """

    _buckets: ShapeBuckets | None = None

    def start_epoch(self, batches: Sequence[np.ndarray]) -> None:
        """Choose the buckets from the first epoch's batches, and make the optimizer capturable."""
        self.replay_count = 0
        if self._buckets or self.eager_reason or not batches:
            return
        self._batch_size = max(map(len, batches))
        if not are_graphs_enabled():
            self.eager_reason = "BENCH_CUDA_GRAPHS is 0"
        elif 0 < self.micro_batch_size < self._batch_size:
            self.eager_reason = f"micro_batch is {self.micro_batch_size}"
        elif not (self.optimizer.defaults.get("fused") and "capturable" in self.optimizer.defaults):
            self.eager_reason = f"{type(self.optimizer).__name__} is not a fused, capturable optimizer"
        else:
            shapes = [
                get_shapes(select_arrays(self.columns, rows)) for rows in batches if len(rows) == self._batch_size
            ]
            self._buckets = ShapeBuckets(shapes, get_padding_sides(self.columns, batches[0]))
            self._steps: dict[int, _CapturedStep] = {}
            self._verified_names: dict[int, set[str]] = defaultdict(set)
            """By bucket, the arrays whose padding has been shown to leave the loss unchanged."""
            self._pool = torch.cuda.graph_pool_handle()
            self._learning_rate, self._skip_update = (torch.zeros((), device=self.device) for _ in range(2))
            # A fused optimizer changes nothing while `found_inf` is 1, which is how `torch.amp` skips a step.
            self.optimizer.found_inf = self._skip_update  # type: ignore[attr-defined]
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            for group in self.optimizer.param_groups:
                group.update(capturable=True, lr=self._learning_rate)

    def run(self, rows: np.ndarray, learning_rate: float) -> Tensor:
        """Take one step on the examples at `rows`, and return their scalar loss, which the next step may overwrite."""
        if self._buckets and not self.eager_reason and len(rows) == self._batch_size:
            try:
                if step := self._prepare_step(self._buckets, select_arrays(self.columns, rows)):
                    self._set_learning_rate(learning_rate)
                    step.graph.replay()
                    self.replay_count += 1
                    return step.loss
            except CaptureError as error:
                self.eager_reason = str(error)
                self._steps.clear()
        with use_capture_stream():  # Autograd binds a parameter's gradient to the stream of its first use.
            return super().run(rows, learning_rate)

    def _set_learning_rate(self, learning_rate: float) -> None:
        if self._buckets:
            self._learning_rate.fill_(learning_rate)
        else:
            super()._set_learning_rate(learning_rate)

    def _prepare_step(self, buckets: ShapeBuckets, arrays: Arrays) -> _CapturedStep | None:
        """Return the step whose inputs now hold the padded `arrays`, or None if no bucket fits them."""
        if (index := buckets.find_bucket(get_shapes(arrays))) is None:
            return None
        padded_arrays = pad_arrays(arrays, buckets.buckets[index], buckets.sides)
        padded_names = {name for name, array in arrays.items() if array.shape != padded_arrays[name].shape}
        if padded_names - self._verified_names[index]:
            self._verify_padding(to_batch(arrays, self.device), to_batch(padded_arrays, self.device))
            self._verified_names[index] |= padded_names
        if step := self._steps.get(index):
            for name, array in padded_arrays.items():
                step.inputs[name].copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)
            return step
        self._steps[index] = step = self._capture_step(to_batch(padded_arrays, self.device))
        return step

    @torch.no_grad()
    def _verify_padding(self, batch: Batch, padded_batch: Batch) -> None:
        """Raise `CaptureError` unless both batches give the same loss without dropout and noise."""
        self.module.eval()
        try:
            with ConstantNoise():
                expected, actual = (self.compute_loss(dict(inputs)) for inputs in (batch, padded_batch))
        except Exception as error:  # If padding is not the cause, the eager step raises it again.
            raise CaptureError(f"the loss fails on a padded batch: {type(error).__name__}: {error}") from None
        finally:
            self.module.train()
        if not torch.allclose(actual, expected, rtol=PADDING_TOLERANCE, atol=1e-5):
            raise CaptureError(f"padding changes the loss from {expected.item():.5g} to {actual.item():.5g}")

    def _capture_step(self, inputs: Batch) -> _CapturedStep:
        """Capture a step on `inputs`. Raise `CaptureError` unless its first replay agrees with an eager step."""
        update_weights = partial(self._update_from_inputs, inputs)
        owners = [getattr(self.compute_loss, "__self__", None), *self.module.modules()]
        with self._preserve_state():
            expected = self._summarize_step(warm_up(update_weights, owners))
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()  # The graph's pool cannot reuse the memory that the warm-up left in the cache.
        graph, loss = capture_graph(update_weights, self._pool)
        with self._preserve_state():
            graph.replay()
            actual = self._summarize_step(loss)
        self.optimizer.zero_grad()
        for name, expected_values in expected.items():
            if not (actual[name] - expected_values).norm() <= REPLAY_TOLERANCE * expected_values.norm():
                raise CaptureError(f"the first replay and an eager step differ in their {name}")
        return _CapturedStep(graph, inputs, loss)

    def _update_from_inputs(self, inputs: Batch) -> Tensor:
        return self.update_weights([(dict(inputs), 1.0)])

    def _summarize_step(self, loss: Tensor) -> dict[str, Tensor]:
        """Return a copy of `loss`, and the gradient norm of each parameter, [parameters]."""
        gradients = [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]
        return {"loss": loss.clone(), "gradients": torch.stack([gradient.norm() for gradient in gradients])}

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Within it, a step leaves the weights, the optimizer, the buffers and the random generator unchanged."""
        rng_state = torch.cuda.get_rng_state(self.device)
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        self._skip_update.fill_(1)
        try:
            yield
        finally:
            self._skip_update.zero_()
            torch.cuda.set_rng_state(rng_state, self.device)
            for buffer, saved_buffer in buffers:
                buffer.copy_(saved_buffer)
