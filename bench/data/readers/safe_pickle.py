"""Loads a published pickle without allowing it to execute code."""

import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

_ALLOWED_CONTAINERS = {
    (module, container_type.__name__): container_type
    for container_type in (list, tuple, dict, set, frozenset, OrderedDict, defaultdict)
    for module in (container_type.__module__, "__builtin__")  # Protocols 0 to 2 use Python 2's module name.
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        """Return the container type `module.name`. Raise `UnpicklingError` for any other global."""
        if (module, name) not in _ALLOWED_CONTAINERS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain containers are loaded")
        return _ALLOWED_CONTAINERS[module, name]


def load_restricted_pickle(path: Path) -> Any:
    """Return the object pickled at `path`, which may contain only strings, numbers and standard containers."""
    with path.open("rb") as stream:
        return _RestrictedUnpickler(stream).load()
