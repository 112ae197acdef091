"""A data file as the plan sees it: groups of rows, each of which is read front to back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packing.storage import Location


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one group."""

    batch: pa.RecordBatch
    places: np.ndarray  # of each row in its group, in the units of `DataFile.groups`
    numbers: np.ndarray  # of each row in its file


@dataclass(frozen=True)
class DataFile(ABC):
    location: Location
    name: str  # relative to the source
    size: int
    digest: str  # with the name and size, this tells whether the file is the one a run began with
    schema: pa.Schema
    groups: tuple[int, ...]  # the length of each group, in rows

    @abstractmethod
    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        """The group's rows, in batches of bounded size."""

    def where(self, number: int) -> str:
        """A row's name in a message."""
        return f"{self.location}, row {number}"
