"""The console for status messages. It writes to standard error, and does not interpret Rich markup."""

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
