"""topicbench: compare models of topic-grounded dialogue under one protocol."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

# torch would dispatch some small GPU matrix products to Triton, which fails without a C compiler and Python's headers.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
# transformers would download kernels from the hub, which are neither pinned nor recorded in a run.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

# Maps each public name to its module. Modules are imported lazily, so that `--help` and `list` start quickly.
# `__init__.pyi` lists the same names for type checkers and editors.
_MODULE_BY_PUBLIC_NAME = {
    "BenchError": "errors",
    "Corpus": "data.corpus",
    "Dataset": "data.dataset",
    "Dialogue": "data.corpus",
    "Example": "data.examples",
    "Metric": "scoring.interface",
    "Model": "model",
    "Prediction": "model",
    "Query": "data.examples",
    "Range": "settings",
    "Settings": "settings",
    "TrainingData": "data.examples",
    "Turn": "data.corpus",
    "TurnOutput": "scoring.interface",
    "audit": "api.audit",
    "check": "report.regression.check",
    "compare": "api.compare",
    "describe": "api.catalog",
    "export": "api.external_predictions",
    "list_datasets": "api.catalog",
    "list_models": "api.catalog",
    "load": "api.trained_model",
    "load_outputs": "api.outputs",
    "read_sheets": "api.rating_sheets",
    "run": "api.run",
    "score": "api.external_predictions",
    "score_personas": "api.personas",
    "table": "api.table",
    "tune": "tuning.search",
    "write_report": "api.report",
    "write_sheets": "api.rating_sheets",
}
__all__ = sorted(_MODULE_BY_PUBLIC_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_PUBLIC_NAME:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    value = getattr(import_module(f"bench.{_MODULE_BY_PUBLIC_NAME[name]}"), name)
    return value if isinstance(value, type) else import_module("bench.api.call_validation").validate_calls(value)


def __dir__() -> list[str]:
    return __all__


def _register_subpackage(name: str) -> None:
    """Register directory `name` as `bench.<name>`. It is inside `bench/` in a wheel, and a sibling in a checkout."""
    wheel_path = Path(__file__).parent / name
    spec = ModuleSpec(f"bench.{name}", None, is_package=True)
    spec.submodule_search_locations = [str(wheel_path if wheel_path.is_dir() else wheel_path.parent.parent / name)]
    sys.modules[spec.name] = globals()[name] = module_from_spec(spec)


_register_subpackage("models")
_register_subpackage("datasets")
