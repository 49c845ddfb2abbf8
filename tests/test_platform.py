import platform

import pytest

from scripts.check_platform import find_platform_problem

LINUX = {"system": "Linux", "machine": "x86_64", "libc_ver": ("glibc", "2.28"), "python_version": "3.11.0"}
MACOS = LINUX | {"system": "Darwin", "machine": "arm64", "libc_ver": ("", ""), "mac_ver": ("14.0",)}


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (LINUX, ""),
        (MACOS, ""),
        (LINUX | {"libc_ver": ("glibc", "2.17")}, "glibc 2.28"),
        (LINUX | {"libc_ver": ("", "")}, "glibc 2.28"),
        (LINUX | {"python_version": "3.9.18"}, "Python 3.11"),
        (LINUX | {"system": "Windows"}, "WSL"),
        (MACOS | {"machine": "x86_64"}, "Intel Macs"),
        (MACOS | {"mac_ver": ("13.6.1",)}, "macOS 14"),
    ],
)
def test_unsupported_platform_is_named(properties, expected, monkeypatch):
    for name, value in properties.items():
        monkeypatch.setattr(platform, name, lambda value=value: value)
    problem = find_platform_problem()
    assert expected in problem if expected else problem == ""
