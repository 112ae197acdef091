"""Links to the manual from everywhere, as they work in a checkout. `make docs` checks them as they work on the site."""

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt

from packing.config.messages import config_keys
from packing.config.objective_options import option_keys
from packing.objectives import OBJECTIVES
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
OTHER_FILES = (
    *("Makefile", "*.yaml", "*.toml", "jobs/*.*", "notebooks/*.ipynb", "benchmarks/**/*.py"),
    *("packing/**/*.py", "packing/**/*.yaml", "packing/**/*.html"),
)
MENTION = re.compile(r"\bdocs/[\w/]+\.md(?:#[\w-]+)?")
OF_OTHER_PROJECTS = {"docs/performance.md"}  # torchtitan's


@functools.cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    spans = [span for block in parse(page) for span in block.children or ()]
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def anchors_of(page):
    """Return the anchors that GitHub makes of the headings."""
    anchors = set()
    blocks = parse(page)
    for opening, heading in zip(blocks, blocks[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            anchors.add(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return anchors


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_a_link_needs_its_file_and_its_anchor(tmp_path):
    (tmp_path / "a.md").write_text("# Set `train.lr`: how?\n\n```\n# code\n```\n")
    page = tmp_path / "b.md"
    page.write_text("[1](a.md#set-trainlr-how) [2](a.md#old) [3](a.md#code) ![4](c.png) [5](#old) `[6](d.md)`")
    assert [link for link in links_of(page) if not leads_somewhere(link, page)] == [
        "a.md#old",
        "a.md#code",
        "c.png",
        "#old",
    ]


def test_every_link_in_a_page_leads_somewhere():
    links = [(page, link) for page in PAGES for link in links_of(page) if not re.match(r"\w+:", link)]
    assert len(links) > 300
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not leads_somewhere(link, page)] == []


def test_every_page_that_a_message_a_comment_or_a_recipe_names_exists():
    files = [file for pattern in OTHER_FILES for file in ROOT.glob(pattern)]
    mentions = {(file.relative_to(ROOT), link) for file in files for link in MENTION.findall(file.read_text())}
    assert (Path("jobs/chat.yaml"), "docs/formats.md") in mentions
    ours = [(file, link) for file, link in mentions if link not in OF_OTHER_PROJECTS]
    assert [f"{file}: {link}" for file, link in ours if not leads_somewhere(link, ROOT / "README.md")] == []


def test_every_recipe_that_a_page_names_exists():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]  # which also names those that are gone
    recipes = {recipe for page in pages for recipe in re.findall(r"\bjobs/\w+\.\w+", page.read_text())}
    assert "jobs/chat.yaml" in recipes
    assert [recipe for recipe in recipes if not (ROOT / recipe).exists()] == []


def test_every_config_key_that_the_manual_tells_a_newcomer_to_set_exists():
    pages = [
        ROOT / "README.md",
        ROOT / "docs/install.md",
        ROOT / "docs/troubleshooting.md",
        *ROOT.glob("docs/guides/*"),
    ]
    named = {key for page in pages for key in re.findall(r"`((?:model|data|train|run)\.[\w.]+)[`=:]", page.read_text())}
    assert len(named) > 30
    assert named - {*config_keys(), *option_keys(OBJECTIVES)} == set()
