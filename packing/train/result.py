"""What `packing.train` returns."""

from dataclasses import dataclass
from typing import Any

from packing.storage import Location
from packing.train.metrics import read_metrics


@dataclass(frozen=True)
class Result:
    run_dir: str
    model_dir: str
    steps: int
    tokens: int
    _folder: Location

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return read_metrics(self._folder)
