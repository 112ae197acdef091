"""HTML pages. They have no script and fetch nothing, and every value in them is escaped."""

import functools
from typing import Any

import jinja2

from packing.console import printable
from packing.report import plots, tables


def render(page: str, found: dict[str, Any], whole: bool) -> str:
    """`whole`: a file of its own, not a part of a notebook."""
    return _environment().get_template(f"{page}.html").render(found=found, whole=whole, page=page)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("packing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plots=plots, tables=tables)
    environment.filters.update(printable=printable, number="{:,}".format)
    return environment
