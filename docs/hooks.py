"""MkDocs hooks: generate the command-line reference, and publish the repository files that pages link to."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel
from typer.main import get_command

from bench.cli.main import app

REPOSITORY_ROOT = Path(__file__).parent.parent
LINK_PATTERN = re.compile(r"(?<=\]\()\.\./[^)#]+")
REPORT_FILES = [
    f"results/reference/{name}" for name in ("scores.csv", "reliance.csv", "leaderboard.md", "ablations.md")
]
"""The files that the reference's report links to."""


class StaticFile(File):
    """A repository file that is copied unchanged, even if it is Markdown."""

    def is_documentation_page(self) -> bool:
        return False


def resolve_external_path(page_path: str, link: str) -> str | None:
    """Return the repository path that `link` on the page `page_path` refers to, or None if it is inside `docs/`."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page_path), link))
    return None if path.startswith("docs/") else path


def on_files(files: Files, config: Any) -> Files:
    paths = {
        resolve_external_path(page.src_uri, link)
        for page in files.documentation_pages()
        for link in LINK_PATTERN.findall(page.content_string)
    }
    for path in filter(None, {*paths, *REPORT_FILES}):
        if (REPOSITORY_ROOT / path).is_file():  # Otherwise, MkDocs reports the link.
            files.append(
                StaticFile(path, str(REPOSITORY_ROOT), config.site_dir, False, inclusion=InclusionLevel.INCLUDED)
            )
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def rewrite_link(match: re.Match[str]) -> str:
        return match[0].removeprefix("../") if resolve_external_path(page.file.src_uri, match[0]) else match[0]

    return re.sub("<!-- commands -->", lambda _: render_commands(), LINK_PATTERN.sub(rewrite_link, markdown))


def render_commands() -> str:
    """Return a section with the help text of each command."""
    sections = []
    for name, command in get_command(app).commands.items():  # type: ignore[attr-defined]
        context = command.context_class(command, info_name=f"topicbench {name}", terminal_width=100)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)
