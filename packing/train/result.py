"""What `packing.train` returns."""

from dataclasses import dataclass, field
from typing import Any

from packing.storage import Location
from packing.train.metrics import read_metrics


@dataclass(frozen=True)
class Result:
    run_dir: str
    model_dir: str | None  # None if the run was stopped
    steps: int
    tokens: int
    stopped_by: int | None  # a signal's number. The same call resumes the run.
    _folder: Location = field(repr=False)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return list(read_metrics(self._folder))

    def _repr_html_(self) -> str:
        from packing.report.run import report

        return report(self._folder.uri)._repr_html_()
