"""The token cache: one memory-mapped Arrow file for each chunk, named by a hash of the chunk's rows.

Chunks do not depend on the seed, `seq_len` or the packer, so any run on the same rows finds them. There is
no index to damage or to lock, and two runs that write one entry write the same bytes.
"""

import datetime
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from packing.core.image_spans import Image
from packing.core.tokens import ORIGIN, Documents, Packs, Problem
from packing.formats.template import Template
from packing.sources.base import digest_of
from packing.storage.location import Location, writing_to

CACHE_FORMAT_VERSION = 2
_KINDS = {"ids": "<i4", "lengths": "<i8", "labels": "<i4", "marks": "|b1"}  # an entry lists those of other columns
_PER_SEGMENT = "segment/"


@dataclass(frozen=True)
class TokenCache:
    folder: Location

    @classmethod
    def at(cls, cache_dir: str) -> "TokenCache":
        return cls(Location.of(cache_dir) / f"tokens-v{CACHE_FORMAT_VERSION}")

    def entry(self, recipe: str, batch: pa.RecordBatch) -> Location:
        """`recipe` stands for everything but the rows that decides the documents."""
        state = xxhash.xxh3_128(f"{recipe} {batch.schema.to_string()}".encode())
        state.update(batch.serialize())
        key = state.hexdigest()
        return self.folder / f"{key[:2]}/{key[2:]}.arrow"

    def load(self, entry: Location) -> Documents | None:
        """None if the entry is missing or damaged."""
        try:
            data = pa.memory_map(entry.path).read_buffer() if entry.is_local else pa.py_buffer(entry.read())
            # The checksum comes first: Arrow trusts the offsets in a file.
            if len(data) < 16 or data[-16:].to_pybytes() != _checksum(entry, data[:-16]):
                return None
            batch = pa.ipc.open_stream(data).read_next_batch()
        except (OSError, pa.ArrowException):
            return None
        notes = {key: json.loads(value) for key, value in batch.schema.metadata.items()}
        kinds = _KINDS | notes.get(b"kinds", {})
        arrays = {name: np.frombuffer(batch[name][0].as_buffer(), kinds[name]) for name in batch.schema.names}
        ids, lengths = arrays.pop("ids"), arrays.pop("lengths")
        segments = {name[len(_PER_SEGMENT) :]: arrays.pop(name) for name in kinds if name.startswith(_PER_SEGMENT)}
        problems = {row: Problem(*each) for row, each in notes[b"problems"]}
        omitted = {row: tuple(each) for row, each in notes.get(b"omitted", ())}
        return Documents(ids, lengths, arrays, segments, problems, omitted)

    def store(self, entry: Location, documents: Documents) -> None:
        arrays = {"ids": documents.ids, "lengths": documents.lengths, **documents.token_columns}
        arrays |= {_PER_SEGMENT + name: each for name, each in documents.segment_columns.items()}
        notes: dict[str, Any] = {
            "problems": [(row, (each.reason, each.detail)) for row, each in documents.problems.items()],
            "omitted": list(documents.omitted.items()),
        }
        if kinds := {name: each.dtype.str for name, each in arrays.items() if name not in _KINDS}:
            notes["kinds"] = kinds
        batch = pa.record_batch(
            {
                name: pa.array([np.asarray(each, _KINDS.get(name)).tobytes()], pa.large_binary())
                for name, each in arrays.items()
            },
            metadata={key: json.dumps(value) for key, value in notes.items()},
        )
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write(batch)
        data = sink.getvalue()
        with writing_to(self.folder), entry.create() as file:
            file.write(data)
            file.write(_checksum(entry, data))

    def load_packs(self, entry: Location) -> Packs | None:
        stored = self.load(entry)
        return None if stored is None else _packs_of(stored)

    def store_packs(self, entry: Location, packs: Packs) -> None:
        self.store(entry, _documents_of(packs))


_OPENS_PACK, _IMAGES, _IMAGE_FILES = "opens pack", "images", "image files"


def _documents_of(packs: Packs) -> Documents:
    columns, opens = dict(packs.segment_columns), np.zeros(len(packs.lengths), bool)
    opens[packs.bounds[:-1]] = True
    columns |= {"origins": packs.origins.view(f"V{ORIGIN.itemsize}"), _OPENS_PACK: opens}
    if images := packs.images.values():
        listed = json.dumps([[each.key, each.text, each.tokens, each.values, len(each.file)] for each in images])
        columns[_IMAGES] = np.frombuffer(listed.encode(), np.uint8)
        columns[_IMAGE_FILES] = np.frombuffer(b"".join(each.file for each in images), np.uint8)
    return Documents(packs.ids, packs.lengths, packs.token_columns, columns)


def _packs_of(stored: Documents) -> Packs:
    columns = stored.segment_columns | {"origins": stored.origins.view(ORIGIN)}
    bounds = np.append(np.flatnonzero(columns.pop(_OPENS_PACK)), len(stored))
    listed, files = json.loads(bytes(columns.pop(_IMAGES, b"[]"))), io.BytesIO(columns.pop(_IMAGE_FILES, b""))  # type: ignore[arg-type]
    images = {key: Image(key, text, tokens, values, files.read(size)) for key, text, tokens, values, size in listed}
    return Packs(stored.ids, stored.lengths, stored.token_columns, columns, bounds=bounds, images=images)


def _checksum(entry: Location, data: pa.Buffer) -> bytes:
    return xxhash.xxh3_128_digest(data, seed=int(entry.name[:16], 16))  # so it fails under another entry's name


def chat_recipe(tokenizer: str, targets: str, templates: Mapping[str, Template]) -> str:
    """In place of the tokenizer's digest, for rows that have a prompt."""
    entries = (
        f"{_spelled(name)}: Template(source={_spelled(each.source)}, variables={_spelled(each.variables)}, "
        f"date={_spelled(each.date)})"
        for name, each in templates.items()
    )
    return digest_of(f"{tokenizer} {targets} {{{', '.join(entries)}}}".encode())


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        quote = '"' if "'" in value and '"' not in value else "'"
        escapes = {"\\": "\\\\", quote: "\\" + quote}
        spell = (escapes.get(c, c) if c.isprintable() else c.encode("unicode_escape").decode() for c in value)
        return quote + "".join(spell) + quote
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelled(key)}: {_spelled(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if type(value) is datetime.date:
        return f"datetime.date({value.year}, {value.month}, {value.day})"
    return repr(value)  # a number, a flag or None; or an object that no config file can hold
