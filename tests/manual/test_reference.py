import re

import pytest

from manual.reference import DOCS, PAGES, render_page
from manual.reference.keys import describe_section
from manual.reference.source import MissingDescription
from packing.config.messages import config_keys
from packing.config.objective_options import option_keys
from packing.config.values import BelowOne, Positive, Section
from packing.objectives import OBJECTIVES


class Described(Section):
    size: Positive | None = None
    """How large it is."""

    rates: tuple[BelowOne, ...] = (0.5,)
    """How fast it goes.

    One for each stage.
    """


class PartlyDescribed(Described):
    colour: str = "red"
    shape: str = "round"
    """This describes only the field above it."""


@pytest.mark.parametrize("name", PAGES)
def test_a_reference_page_is_up_to_date(name):
    assert (DOCS / name).read_text() == render_page(name), "Run: python -m manual.reference"


def test_the_reference_has_exactly_the_keys_that_a_config_accepts():
    accepted = {key for key in config_keys() + option_keys(OBJECTIVES) if "." in key}
    described = re.findall(r"^### `(.+)`$", render_page("config.md"), re.MULTILINE)
    assert sorted(described) == sorted(key for key in accepted if not key.startswith("data.eval."))


def test_a_key_is_described_by_its_default_its_type_and_its_docstring():
    assert describe_section(Described, prefix="toy") == [
        "### `toy.size`",
        "Default: `null`. Type: number > 0 or `null`.",
        "How large it is.",
        "### `toy.rates`",
        "Default: `[0.5]`. Type: list of number ≥ 0 and < 1.",
        "How fast it goes.\n\nOne for each stage.",
    ]


def test_a_key_with_no_docstring_is_refused():
    with pytest.raises(MissingDescription, match=r"toy\.colour has no description"):
        describe_section(PartlyDescribed, prefix="toy")
