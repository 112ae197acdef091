"""metrics.jsonl."""

import json
import math
from typing import Any

from packing.storage import Location, writing_to

METRICS = "metrics.jsonl"


def read_metrics(folder: Location) -> list[dict[str, Any]]:
    file = folder / METRICS
    return [json.loads(line) for line in file.read().splitlines()] if file.exists() else []


class MetricsLog:
    def __init__(self, folder: Location) -> None:
        self.file = folder / METRICS

    def append(self, record: dict[str, Any]) -> None:
        with writing_to(self.file), open(self.file.path, "a") as file:
            file.write(json.dumps(_finite(record)) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
