"""Executes each run in a separate subprocess, so that the side effects of one model cannot affect another."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from loky.backend import get_context

from bench.errors import BenchError
from bench.imports.module_finder import is_builtin_module, is_user_file

Result = TypeVar("Result")
_pending_imports: list[str] = []
"""The library modules that a trusted run has imported, and that this process imports before its next fork."""


def run_in_subprocess(function: Callable[..., Result], *arguments: Any, fork: bool, trusted: bool) -> Result:
    """Return `function(*arguments)`, computed in a new process. Raise `BenchError` if that process terminates early.

    With `fork`, the subprocess inherits the loaded libraries and data. Forking is safe only on Linux, so `fork` is
    ignored elsewhere. If `trusted` is true, the libraries that `function` imports are imported in this process before
    the next fork, so that later runs inherit them.
    """
    if fork := fork and sys.platform == "linux":
        while _pending_imports:
            with suppress(Exception):
                import_module(_pending_imports.pop())
        gc.freeze()  # The garbage collector would write to every object, which triggers copy-on-write in the child.
    context: Any = multiprocessing.get_context("fork") if fork else get_context("loky")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_call_and_send_result, args=(writer, os.getpid(), function, arguments))
    process.start()
    gc.unfreeze()
    try:
        # Poll instead of closing `writer` and waiting for EOF: a process that the run started could keep the pipe open.
        while not reader.poll(0.1):
            if not process.is_alive() and not reader.poll():
                raise BenchError(_describe_exit_code(process.exitcode))
        result, imported_libraries = reader.recv()
    finally:
        process.join(2)
        process.terminate()
        reader.close()
        writer.close()
    if isinstance(result, BenchError):
        raise result
    if trusted:
        _pending_imports.extend(reversed(imported_libraries))
    return result


def exit_with_parent(parent_pid: int) -> None:
    """Make this process ignore SIGINT, and exit when the process `parent_pid` terminates.

    The main process handles Ctrl-C and stops its workers. If it is killed instead, they exit by themselves.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=poll_parent, daemon=True).start()


def _call_and_send_result(
    writer: Connection, parent_pid: int, function: Callable[..., object], arguments: tuple[Any, ...]
) -> None:
    """Send the result or `BenchError` of `function(*arguments)` to `writer`, with the libraries that it imported."""
    exit_with_parent(parent_pid)
    initial_modules = set(sys.modules)
    try:
        result = function(*arguments)
    except BenchError as error:
        result = BenchError(str(error))
    module_files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    imported_libraries = [
        name
        for name, file in module_files.items()
        if file and not (name in initial_modules or is_builtin_module(name) or is_user_file(file))
    ]
    writer.send((result, imported_libraries))


def _describe_exit_code(exit_code: int) -> str:
    """Return the error message for a subprocess that ended without a result. A negative `exit_code` is a signal."""
    if exit_code >= 0:
        return f"The run's process exited with status {exit_code} before it finished. Check for a call to os._exit."
    if (signal_name := signal.Signals(-exit_code).name) == "SIGKILL":
        return "The run's process was killed (SIGKILL), probably for lack of memory. Lower --jobs, or set micro_batch."
    return f"The run's process was terminated by {signal_name}, probably in a compiled library."
