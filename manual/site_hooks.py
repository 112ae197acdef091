"""MkDocs hooks that let the same Markdown work in a checkout and on the site.

Pages link to files outside docs/, such as ../jobs/chat.yaml and ../CHANGELOG.md. Each such file is added to the site
under repository/, and the links are rewritten to match.
"""

import logging
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).resolve().parents[1]
_LINK_TARGET = re.compile(r"(?<=\]\()[^\s():#]+(?=[)#])")  # the path in [text](path) or [text](path#anchor)
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".json": "json", ".txt": "text"}
_STRAY_BLOCK = re.compile(r"<p>(?:(?!</p>).)*?\n\s*(?:- |1\. |\|).*?</p>", re.DOTALL)
_LOGGER = logging.getLogger("mkdocs.hooks")


def on_files(files: Files, config: Any) -> Files:
    """Add the files outside docs/ that any page links to, also by way of another such file."""
    pages = [f"docs/{file.src_uri}" for file in files.documentation_pages()]
    while pages:
        page = pages.pop()
        for target in _LINK_TARGET.findall((_ROOT / page).read_text()):
            path = _resolve(target, page)
            if path and not path.startswith("docs/") and not files.get_file_from_path(_site_path(path)):
                files.append(_make_site_file(path, config))
                if path.endswith(".md"):
                    pages.append(path)
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point each link at its file's place on the site."""
    site_path = page.file.src_uri
    source_path = site_path.removeprefix("repository/") if site_path.startswith("repository/") else f"docs/{site_path}"

    def rewrite(link: re.Match[str]) -> str:
        path = _resolve(link[0], source_path)
        return posixpath.relpath(_site_path(path), posixpath.dirname(site_path) or ".") if path else link[0]

    is_listing = not (_ROOT / source_path).exists()
    return markdown if is_listing else _LINK_TARGET.sub(rewrite, markdown)


def on_page_content(html: str, page: Any, **_: Any) -> None:
    """Fail on a list or a table that GitHub would render, but that MkDocs has taken for part of a paragraph."""
    for paragraph in _STRAY_BLOCK.findall(html):
        _LOGGER.warning(f"{page.file.src_uri}: a list or a table needs a blank line before it: {paragraph[:100]}")


def _resolve(target: str, page: str) -> str | None:
    """Return the path from the repository's root of the file that a page links to, or None if there is no such file."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(page), target))
    return path if (_ROOT / path).is_file() else None


def _site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path}.md" if Path(path).suffix in _LANGUAGES else f"repository/{path}"


def _make_site_file(path: str, config: Any) -> File:
    """Make a page of Markdown, a listing of code, or a download of anything else, such as a notebook."""
    content = (_ROOT / path).read_bytes()
    if language := _LANGUAGES.get(Path(path).suffix):
        heading = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n"
        content = f"{heading}````{language}\n{content.decode()}````\n".encode()
    return File.generated(config, _site_path(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
