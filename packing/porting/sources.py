"""The original's datasets on their way to `data.sources`, and the validation split."""

import math
from dataclasses import dataclass, field
from typing import Any

from packing.porting.keys import Keys


@dataclass
class Source:
    """One entry of `data.sources`. Several keys narrow its rows, so the slice is put together last."""

    path: str
    split: str = ""  # without the slice
    start: str = ""  # of the slice: a row number or a percentage
    stop: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # the entry's other keys

    @property
    def is_text(self) -> bool:
        return self.settings.get("format") == "text"

    def set_split(self, split: str) -> None:
        """Take a split as `datasets` spells it, such as `train` or `train[:10%]`."""
        self.split, _, ends = split.strip().removesuffix("]").partition("[")
        self.start, _, self.stop = ends.replace(" ", "").replace("_", "").partition(":")

    def map_column(self, part: str, column: str) -> None:
        if column != part:
            self.settings.setdefault("columns", {})[part] = column

    def ignore_columns(self, *columns: str) -> None:
        """Leave out columns that would be read here, and that the original does not read."""
        mapped = self.settings.get("columns", {})
        if ignored := [column for column in columns if column not in (*mapped, *mapped.values())]:
            self.settings["ignore_columns"] = ignored

    def as_entry(self) -> dict[str, Any]:
        entry = {"path": self.path}
        if self.start or self.stop:
            entry["split"] = f"{self.split}[{self.start}:{self.stop}]"
        elif self.split:
            entry["split"] = self.split
        return entry | self.settings


def hub_path(name: str) -> str:
    return f"hf://datasets/{name}"


def write_sources(keys: Keys, training: list[Source], evaluation: list[Source], size_key: str) -> None:
    """Set `data.sources` and what is evaluated on. `size_key` has the validation split's share, or its rows."""
    size = keys.number(size_key)
    if not size:
        keys.carried(size_key, "No rows are held out.")
    elif evaluation:
        keys.not_carried(size_key, "There are datasets for evaluation, so no rows are held out.")
    elif size < 1:
        keys.carry(size_key, "data.holdout", size, "The share is approximate, and other rows are drawn.")
    elif any(source.start for source in training):
        keys.not_carried(size_key, "No rows are held out. Set data.holdout to their share.")
    else:
        rows = str(math.ceil(size / len(training)))
        for source in training:
            settings = {key: value for key, value in source.settings.items() if key not in ("weight", "max_rows")}
            evaluation = [*evaluation, Source(source.path, source.split, stop=rows, settings=settings)]
            source.start = rows
        note = (
            f"data.eval has the first {rows} rows of each source, not random ones. data.holdout draws a random share."
        )
        keys.differs(size_key, note)

    for source in training:
        if not source.is_text and keys.port.objective != "grpo":
            source.settings["group_by"] = "none"  # neither trainer keeps the answers to one prompt in one step
    keys.port.set("data.sources", [source.as_entry() for source in training])
    if evaluation:
        keys.port.set("data.eval", [source.as_entry() for source in evaluation])
