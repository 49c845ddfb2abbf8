"""Simulates CUDA graphs on a CPU: a replay repeats the captured operators on the same tensors, without Python code."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.nn.cuda import capture
from bench.nn.cuda.graphed_step import GraphedStep

SYNCHRONIZING_OPERATORS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


class SimulatedGraph(TorchDispatchMode):
    """Records operators between `capture_begin` and `capture_end`, and then undoes their in-place changes."""

    is_capturing = False

    def capture_begin(self, *arguments, **options):
        self.calls, self.saved_tensors, self.rng_state = [], [], torch.default_generator.get_state()
        SimulatedGraph.is_capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        SimulatedGraph.is_capturing = False
        torch.set_rng_state(self.rng_state)
        for tensor, saved_tensor in reversed(self.saved_tensors):
            tensor.data.copy_(saved_tensor)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in SYNCHRONIZING_OPERATORS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs or {})
        for schema, value in zip(operator._schema.arguments, args, strict=False):
            if schema.alias_info and schema.alias_info.is_write:
                self.saved_tensors += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view:
            # Aliases retain the shapes that the tensors have now, even if an in-place view changes them later.
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for output, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                    output.data.copy_(value)


class SynchronizationDetector(TorchDispatchMode):
    """Simulates `torch.cuda.set_sync_debug_mode`."""

    def set_mode(self, mode):
        if mode == "error":
            self.__enter__()
        else:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in SYNCHRONIZING_OPERATORS:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operator(*args, **kwargs or {})


def simulate_cuda(monkeypatch):
    """Make the trainer use `GraphedStep` on the CPU, with simulated graphs and streams."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {
        "CUDAGraph": SimulatedGraph,
        "is_current_stream_capturing": lambda: SimulatedGraph.is_capturing,
        "graph_pool_handle": lambda: None,
        "current_device": lambda: "cpu",
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": SynchronizationDetector().set_mode,
        "get_rng_state": lambda device: torch.default_generator.get_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    host_rng_state = torch.get_rng_state()  # The CPU's generator stands for the device's, so the host's is constant.
    monkeypatch.setattr(torch, "get_rng_state", lambda: host_rng_state)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(capture, "_get_capture_stream", lambda device_index: stream)
    monkeypatch.setattr(capture, "_reset_capture_state", lambda pool: None)
    monkeypatch.setattr("bench.nn.trainer.EagerStep", GraphedStep)
