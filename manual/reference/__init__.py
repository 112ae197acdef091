"""The reference pages, generated from the source. `python -m manual.reference` brings them up to date.

Each page has a generated part between two markers. The text around that part is written by hand, in the page itself.
"""

from collections.abc import Callable
from pathlib import Path

from manual.reference.commands import describe_commands
from manual.reference.functions import describe_public_names
from manual.reference.keys import describe_keys

DOCS = Path(__file__).parents[2] / "docs"
PAGES: dict[str, Callable[[], list[str]]] = {
    "config.md": describe_keys,
    "commands.md": describe_commands,
    "api.md": describe_public_names,
}

_START = "<!-- Generated from the source by `python -m manual.reference`. Edit the docstrings, and not this part. -->"
_END = "<!-- End of the generated part. -->"


def render_page(name: str) -> str:
    """Return the text that a page should have: its handwritten parts, around a fresh generated part."""
    page = (DOCS / name).read_text()
    before = page[: page.index(_START)]
    after = page[page.rindex(_END) + len(_END) :]
    return before + "\n\n".join([_START, *PAGES[name](), _END]) + after
