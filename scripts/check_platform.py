"""Exit with a message unless the pinned libraries have wheels for this platform. It must parse on any Python 3."""

import platform
import sys


def parse_version(text: str) -> tuple:
    return tuple(int(part) for part in text.split(".")[:2] if part.isdigit())


def find_platform_problem() -> str:
    """Return why the pinned libraries cannot be installed, or an empty string if they can."""
    system, (libc, libc_version) = platform.system(), platform.libc_ver()
    if not (3, 11) <= parse_version(platform.python_version()) <= (3, 14):
        return "The pinned libraries need Python 3.11 to 3.14. Name such an interpreter in PYTHON."
    if system == "Darwin" and platform.machine() != "arm64":
        return "torch has no wheels for Intel Macs. On Apple silicon, name an arm64 interpreter in PYTHON."
    if system == "Darwin" and parse_version(platform.mac_ver()[0]) < (14,):
        return "torch's wheels need macOS 14 or later."
    if system == "Linux" and (libc != "glibc" or parse_version(libc_version) < (2, 28)):
        return "torch's wheels need glibc 2.28 or later. Use a container with a newer distribution."
    return "" if system in ("Darwin", "Linux") else "This script needs Linux or macOS. On Windows, use WSL."


if __name__ == "__main__":
    sys.exit(find_platform_problem() or None)
