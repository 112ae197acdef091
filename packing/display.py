"""Results that are plain dicts to a program, and pages in a notebook."""

import os
from typing import Any, ClassVar

from packing.storage import Location, writing_to


class Shown(dict[str, Any]):
    page: ClassVar[str]

    def _repr_html_(self) -> str:
        from packing.report.pages import render

        return render(self.page, self, whole=False)

    def write_html(self, file: str | os.PathLike[str]) -> None:
        """Write the page as one file that works offline."""
        from packing.report.pages import render

        with writing_to(Location.of(file)):
            Location.of(file).write(render(self.page, self, whole=True))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(f"<{type(self).__name__} with the keys {', '.join(self)}>")  # a notebook stores this too
