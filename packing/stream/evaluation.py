"""The evaluation set. It is collected when it is first needed, and the run keeps it."""

import io
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from packing.core.image_spans import Image
from packing.core.tokens import IGNORE, ORIGIN, Documents, Packs
from packing.sources.base import digest_of
from packing.storage.location import Location, writing_to
from packing.stream.batching.steps import Step, StepInfo
from packing.stream.cursor import Cursor
from packing.stream.pack.block_packer import steps_from
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.decoding import with_pixels
from packing.stream.spec import StreamSpec, fingerprint
from packing.tokenization.encoder import Encoder, SpanEncoder

_FILE_TOKENS, _FILE_BYTES = 1 << 22, 64 << 20
_DECODERS = 4
_BYTES_PER_TOKEN = 6  # more than most text has
_COUNT = "parts.json"  # written last
_OPENS_PACK, _IMAGES, _IMAGE_FILES = "opens pack", "images", "image files"


def block_bytes_for(block_bytes: int, tokens: int | None) -> int:
    """Held-out rows are expensive to find, so a block should not hold many more than are wanted."""
    return min(block_bytes, _BYTES_PER_TOKEN * tokens) if tokens else block_bytes


@dataclass(frozen=True)
class EvaluationSet:
    spec: StreamSpec
    packs_per_step: int
    most_steps: int | None
    folder: Location

    @classmethod
    def of(cls, spec: StreamSpec, packs_per_step: int, most_steps: int | None, folder: Location) -> "EvaluationSet":
        key = json.dumps([fingerprint(spec), spec.config.bad_rows, packs_per_step, most_steps], sort_keys=True)
        return cls(spec, packs_per_step, most_steps, folder / digest_of(key.encode()))

    def steps(self) -> Iterator[Step]:
        """It keeps images as their files' bytes, which take a small part of what their pixels do."""
        sizes, names, number = SpanEncoder(Encoder(self.spec.tokenizer)).text_sizes(), len(self.spec.names), 0
        for part in self._parts():
            for at in range(0, len(part), self.packs_per_step):
                packs, number = part.slice(at, at + self.packs_per_step), number + 1
                if packs.images and self.spec.processor:
                    with ThreadPoolExecutor(_DECODERS) as pool:
                        packs = with_pixels(packs, self.spec.processor, pool.map)
                spelt = sizes[np.clip(packs.labels, 0, len(sizes) - 1)] * (packs.labels != IGNORE)
                own = tuple(packs.by_source(np.add.reduceat(spelt, packs.offsets[:-1]), names))
                more = {"epoch": 1, "digest": packs.digest(), "cursor": Cursor(step=number), "source_bytes": own}
                yield Step(StepInfo.of(packs, names, **more), packs)

    def _parts(self) -> Iterator[Packs]:
        """From a part that is missing or damaged on, they are collected."""
        store, count, loaded = TokenCache(self.folder), math.inf, 0
        with suppress(FileNotFoundError, ValueError):
            count = int((self.folder / _COUNT).read())
        while loaded < count and (stored := store.load(self._entry(loaded))) is not None:
            yield _packs_of(stored)
            loaded += 1
        if loaded < count:
            for packs in islice(self._collected(), loaded, None):
                store.store(self._entry(loaded), _documents_of(packs))
                loaded += 1
                yield packs
            with writing_to(self.folder):
                (self.folder / _COUNT).write(str(loaded))

    def _collected(self) -> Iterator[Packs]:
        held: list[Packs] = []
        spec, full = replace(self.spec, pixels=False), 0.0
        for step in islice(steps_from(spec, spec.start(), self.packs_per_step, 1), self.most_steps):
            held.append(step.packs)
            full += step.info.tokens / _FILE_TOKENS + sum(e.nbytes for e in step.packs.images.values()) / _FILE_BYTES
            if full >= 1:
                yield Packs.join(held)
                held, full = [], 0
        if held:
            yield Packs.join(held)

    def _entry(self, number: int) -> Location:
        return self.folder / f"{number:016}.arrow"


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
