"""Locate a browser for the HTML report tests. Executing this module installs one if none is found."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

EXECUTABLE_NAMES = [
    "google-chrome",
    "chromium",
    "chromium-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
]
BROWSER_MISSING_MESSAGE = (
    "No browser was found for the HTML report tests. Install Chromium or Chrome, or set BENCH_BROWSER to its path."
)


def find_browser():
    """Return the path of the executable from `BENCH_BROWSER`, the system or Playwright, or None if there is none."""
    if path := os.environ.get("BENCH_BROWSER") or next(filter(None, map(shutil.which, EXECUTABLE_NAMES)), None):
        return path
    with sync_playwright() as playwright:
        bundled_path = playwright.chromium.executable_path
    return bundled_path if Path(bundled_path).exists() else None


def install_browser():
    """Install Chromium with apt, only as root or in CI, and fall back to Playwright's installer."""
    is_root = os.geteuid() == 0
    if shutil.which("apt-get") and (is_root or (os.environ.get("CI") and shutil.which("sudo"))):
        apt_command = [*([] if is_root else ["sudo", "-n"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt_command, "update"])
        subprocess.run([*apt_command, "install", "--yes", "--no-install-recommends", "chromium"])
    if not find_browser():
        subprocess.run([sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"])


if __name__ == "__main__" and not find_browser():
    print("Installing a browser for the HTML report tests", file=sys.stderr)
    install_browser()
    if not find_browser():
        print(BROWSER_MISSING_MESSAGE, file=sys.stderr)
        sys.exit(bool(os.environ.get("CI")))
