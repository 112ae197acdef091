"""Results as HTML pages. They have no script and fetch nothing, and every value in them is escaped."""

import functools
import os
from typing import Any, ClassVar

import jinja2

from packing.core.console import printable
from packing.storage.location import Location, writing_to


class Shown(dict[str, Any]):
    """A plain dict to a program, and a page in a notebook."""

    page: ClassVar[str]

    def _repr_html_(self) -> str:
        return render(self.page, self, whole=False)

    def write_html(self, file: str | os.PathLike[str]) -> None:
        """Write the page as one file that works offline."""
        with writing_to(Location.of(file)):
            Location.of(file).write(render(self.page, self, whole=True))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(f"<{type(self).__name__} with the keys {', '.join(self)}>")  # a notebook stores this too


def render(page: str, result: dict[str, Any], whole: bool) -> str:
    """`whole`: a file of its own, not a part of a notebook."""
    return _environment().get_template(f"{page}.html").render(result=result, whole=whole, page=page)


@functools.cache
def _environment() -> jinja2.Environment:
    from packing.reports import plots, tables

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("packing.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plots=plots, tables=tables)
    environment.filters.update(printable=printable, number="{:,}".format)
    return environment
