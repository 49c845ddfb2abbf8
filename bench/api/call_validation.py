"""Validates the arguments of each public function against its annotations."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from bench.data.frames import Frame, save_frames
from bench.errors import BenchError, make_unknown_name_error

_DATASET_PARAMETERS = ("dataset", "datasets")


@cache
def get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


@cache
def validate_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that raises `BenchError` for a wrong argument, and passes in-memory datasets as paths."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        prefix, annotations = f"bench.{function.__name__}", get_type_hints(function)
        for name in kwargs.keys() - signature.parameters.keys():
            raise BenchError(f"{prefix}: {make_unknown_name_error('argument', name, signature.parameters)}")
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise BenchError(f"{prefix}: {error}. See help({prefix}).") from None
        for name, value in arguments.items():
            is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Frame)
            try:
                value = get_type_adapter(annotations[name]).validate_python(list(value) if is_collection else value)
            except ValidationError as error:
                cause = error.errors()[0]["msg"]
                raise BenchError(
                    f"{prefix}: {name} cannot be {reprlib.repr(value)}. {cause}. See help({prefix})."
                ) from None
            arguments[name] = save_frames(value) if name in _DATASET_PARAMETERS else value
            if name == "dataset" and isinstance(arguments[name], list):
                raise BenchError(f"{prefix}: dataset has {len(arguments[name])} datasets. Pass one.")
        return function(**arguments)

    return call_function
