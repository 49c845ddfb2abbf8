"""User-facing errors, which the CLI prints without a traceback."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BenchError(Exception):
    """Invalid input or a missing resource. The message states the cause and the remedy."""


class DataUnavailableError(BenchError):
    """A dataset's file is not in the data directory and could not be downloaded."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> BenchError:
    """Return the error for an unknown `name`. It suggests the closest of `valid_names`, or else lists them all."""
    sorted_names = sorted(valid_names)
    matches = get_close_matches(name.lower(), sorted_names, n=1)
    hint = f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(sorted_names) or '(none)'}."
    return BenchError(f"Unknown {category} '{name}'. {hint}")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `BenchError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = format_pip_command(f".[{extra}]")
        raise BenchError(f"{error.name} is not installed. In the checkout, run: {command}") from None


def format_pip_command(*arguments: str) -> str:
    """Return the shell command that installs `arguments` into this interpreter's environment, activated or not."""
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
