"""Reads the fenced code blocks of the manual, with the comment above each."""

import re
from typing import NamedTuple

from tests.helpers import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
BLOCK_PATTERN = re.compile(r"^(?:<!-- ([^\n]*?) -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    comment: str
    language: str
    source: str

    @property
    def is_runnable(self):
        return self.comment.partition(": ")[0] in ("", "source") and self.language in ("sh", "python")


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))]
