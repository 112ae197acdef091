"""Results as HTML pages. A page has no script and fetches nothing, and every value in it is escaped."""

import functools
import os
from typing import Any, ClassVar

import jinja2

from packing.core.console import printable
from packing.storage.location import Location, writing_to


class Shown(dict[str, Any]):
    """A command's result: a plain dict to a program, and a page in a notebook."""

    page: ClassVar[str]  # the name of its file in templates/, and of its view in terminal.py

    def write_html(self, file: str | os.PathLike[str]) -> None:
        """Write the page as one file that works offline."""
        location = Location.of(file)
        with writing_to(location):
            location.write(_render_page(self, standalone=True))

    def _repr_html_(self) -> str:
        return _render_page(self, standalone=False)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """Give IPython a short text form. A notebook stores it beside the page, so it should not be the whole dict."""
        printer.text(f"<{type(self).__name__} with the keys {', '.join(self)}>")


def _render_page(result: Shown, standalone: bool) -> str:
    """Render a whole HTML document if `standalone` is set, and otherwise a fragment for a notebook."""
    template = _environment().get_template(f"{result.page}.html")
    return template.render(result=result, standalone=standalone, page=result.page)


@functools.cache
def _environment() -> jinja2.Environment:
    from packing.reports import plots, summaries, tables  # not at the top: matplotlib is slow to import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("packing.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plots=plots, summaries=summaries, tables=tables)
    environment.filters.update(printable=printable, number="{:,}".format)
    return environment
