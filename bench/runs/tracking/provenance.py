"""Collects the commits, library versions and hardware for a run record."""

import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from bench.fingerprint import PACKAGE_DIRECTORY

LIBRARIES = ("topicbench", "torch", "transformers", "tokenizers", "torch-geometric", "lightgbm", "peft", "numpy")


@cache
def get_package_commit() -> str:
    """Return the commit of the package's checkout, or an empty string if the package does not run from one.

    Modified source files add the suffix `-dirty`. Modified results do not.
    """
    root = PACKAGE_DIRECTORY.parent
    return _describe_head(root, ["bench", "models", "datasets"]) if (root / ".git").exists() else ""


def get_plugin_commit(files: Sequence[Path]) -> str:
    """Return the commit of the repository that contains `files[0]`, or an empty string if there is none.

    A modification of any of `files` in that repository adds the suffix `-dirty`.
    """
    root = Path(_run_git(files[0].parent, "rev-parse", "--show-toplevel"))
    if not _run_git(root, "ls-files", "--cached", "--others", "--exclude-standard", str(files[0])):
        return ""  # For example, a package that is installed in a virtual environment which the repository ignores.
    return _describe_head(root, [str(file) for file in files if file.is_relative_to(root)])


def _describe_head(root: Path, source_paths: Sequence[str]) -> str:
    """Return the abbreviated HEAD hash of the repository `root`, with `-dirty` if `source_paths` are modified."""
    head = _run_git(root, "rev-parse", "--short=12", "--verify", "--quiet", "HEAD")
    return head + ("-dirty" if head and _run_git(root, "status", "--porcelain", "--", *source_paths) else "")


def _run_git(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory`. Return its stripped stdout, or an empty string if it cannot start."""
    with suppress(OSError):
        return subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True).stdout.strip()
    return ""


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed `LIBRARIES`, by name."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def describe_hardware(device: str) -> dict[str, Any]:
    """Return the name of `device`, the CPU's model, architecture and instruction set, and torch's thread count."""
    device_name = torch.cuda.get_device_name(device) if device.startswith("cuda") else "cpu"
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {"device": device_name, "cpu": _get_cpu_model(), "processor": processor, "threads": torch.get_num_threads()}


def _get_cpu_model() -> str:
    """Return the CPU's model name, or an empty string if the operating system reports none."""
    if sys.platform == "darwin":
        return subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
    with suppress(OSError):
        return "".join(re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1])
    return ""
