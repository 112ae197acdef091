"""Keeping a resumed run on the hub commits that it began with. stream/fingerprint.py does so for data.sources."""

from collections.abc import Sequence
from typing import NamedTuple

from packing.checkpoint.record import Record
from packing.config.data import DataConfig, SourceConfig
from packing.config.schema import Config


class _Pin(NamedTuple):
    asked: str | None  # the `revision` key, as the run had it
    commit: str  # what that came to


def with_revisions_as_asked(config: Config, record: Record) -> Config:
    """Put back each `revision` that the run began with where the config names the commit that it came to.

    resolved.yaml names those commits. So it and the run's own config can take turns, and neither is a change.
    """
    model = config.model
    source = record.model.source
    if model.name == source.name and model.revision == source.revision:
        model = model.model_copy(update={"revision": record.model_settings.revision})

    def as_asked(entries: Sequence[SourceConfig], pins: dict[int, _Pin]) -> list[SourceConfig]:
        restored = list(entries)
        for index, pin in pins.items():
            if entries[index].revision == pin.commit:
                restored[index] = entries[index].model_copy(update={"revision": pin.asked})
        return restored

    data = config.data
    changes = {
        "sources": as_asked(data.sources, _training_pins(data, record)),
        "eval": as_asked(data.eval, _evaluation_pins(data, record)),
    }
    return config.model_copy(update={"model": model, "data": data.model_copy(update=changes)})


def pin_evaluation(data: DataConfig, record: Record) -> DataConfig:
    """Give data.eval the hub commits that the run was evaluated on, unless the config asks for others."""
    entries = list(data.eval)
    for index, pin in _evaluation_pins(data, record).items():
        if entries[index].revision == pin.asked:
            entries[index] = entries[index].model_copy(update={"revision": pin.commit})
    return data.model_copy(update={"eval": entries})


def _training_pins(data: DataConfig, record: Record) -> dict[int, _Pin]:
    """Return the pin of each hub dataset in data.sources, by its index."""
    if len(data.sources) != len(record.stream.sources):
        return {}
    pairs = enumerate(zip(record.revisions, record.stream.sources, strict=True))
    return {index: _Pin(asked, stored.commit) for index, (asked, stored) in pairs if stored.commit}


def _evaluation_pins(data: DataConfig, record: Record) -> dict[int, _Pin]:
    """Return the pin of each hub dataset in data.eval that the run had at the same index."""
    if record.losses.evaluation is None:
        return {}
    # data.eval may change on resuming, and the held-out rows follow its entries in the fingerprint.
    entries = zip(data.eval, record.config["data"]["eval"], record.losses.evaluation.sources, strict=False)
    return {
        index: _Pin(before["revision"], stored.commit)
        for index, (entry, before, stored) in enumerate(entries)
        if stored.commit and entry.path == before["path"]
    }
