"""The evaluation set. It is collected from its stream when it is first needed, and then kept in the run's folder."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from packing.core.tokens import IGNORE, Packs
from packing.sources.base import digest_of
from packing.storage.location import Location, writing_to
from packing.stream.batching.steps import GlobalStep, StepInfo
from packing.stream.cursor import Cursor
from packing.stream.fingerprint import fingerprint
from packing.stream.local import steps_from
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.decoding import with_pixels
from packing.stream.spec import StreamSpec
from packing.tokenization.encoder import Encoder, SpanEncoder

# A file is full when its shares of these two limits add up to 1.
_FILE_TOKENS = 1 << 22
_FILE_IMAGE_BYTES = 64 << 20
_FILE_COUNT = "parts.json"  # holds the number of files. It is written last, so it also shows that the set is complete.
_DECODER_THREADS = 4
_BYTES_PER_TOKEN = 6  # more than most text has


def block_bytes_for(block_bytes: int, tokens: int | None) -> int:
    """Choose the block size for an evaluation set of this many tokens, or of all its rows if that is None.

    Held-out rows are expensive to find, so a block should not hold many more than are wanted.
    """
    if not tokens:
        return block_bytes
    return min(block_bytes, _BYTES_PER_TOKEN * tokens)


@dataclass(frozen=True)
class EvaluationSet:
    """The first epoch of a stream, or the first `most_steps` of it, stored in files of whole steps.

    Images are stored as their files' bytes, which take a small part of the room that their pixels would.
    """

    spec: StreamSpec
    packs_per_step: int
    most_steps: int | None
    folder: Location

    @classmethod
    def of(cls, spec: StreamSpec, packs_per_step: int, most_steps: int | None, folder: Location) -> Self:
        """Describe a set that is kept below `folder`, in a subfolder named after all that decides its content."""
        key = json.dumps([fingerprint(spec).digest(), spec.packing.bad_rows, packs_per_step, most_steps])
        return cls(spec, packs_per_step, most_steps, folder / digest_of(key.encode()))

    def steps(self) -> Iterator[GlobalStep]:
        """Yield the set's steps, with their images decoded."""
        token_bytes = SpanEncoder(Encoder(self.spec.tokenizer)).text_sizes()
        number = 0
        for file_packs in self._load_or_collect():
            for start in range(0, len(file_packs), self.packs_per_step):
                number += 1
                yield self._make_step(file_packs.slice(start, start + self.packs_per_step), number, token_bytes)

    def _make_step(self, packs: Packs, number: int, token_bytes: np.ndarray) -> GlobalStep:
        """`token_bytes` is `[vocabulary]`: how many bytes of text each id spells, for the bits per byte."""
        if packs.images and self.spec.processor:
            with ThreadPoolExecutor(_DECODER_THREADS) as pool:
                packs = with_pixels(packs, self.spec.processor, pool.map)
        source_count = len(self.spec.names)
        label_bytes = token_bytes[np.clip(packs.labels, 0, len(token_bytes) - 1)]
        target_bytes = np.where(packs.labels != IGNORE, label_bytes, 0)
        segment_bytes = np.add.reduceat(target_bytes, packs.offsets[:-1])
        info = StepInfo.of(
            packs,
            source_count,
            epoch=1,
            digest=packs.digest(),
            cursor=Cursor(step=number),
            source_bytes=tuple(packs.by_source(segment_bytes, source_count)),
        )
        return GlobalStep(info, packs)

    def _load_or_collect(self) -> Iterator[Packs]:
        """Yield each file's packs. From the first file that is missing or damaged on, they are collected and stored."""
        store = TokenCache(self.folder)
        file_count = self._read_file_count()
        number = 0
        while number < file_count:
            packs = store.load_packs(self._file(number))
            if packs is None:
                break
            yield packs
            number += 1
        if number == file_count:
            return

        for packs in islice(self._collect(), number, None):
            store.store_packs(self._file(number), packs)
            number += 1
            yield packs
        with writing_to(self.folder):
            (self.folder / _FILE_COUNT).write(str(number))

    def _read_file_count(self) -> float:
        """Return infinity if the set has not been collected to its end."""
        try:
            return int((self.folder / _FILE_COUNT).read())
        except (FileNotFoundError, ValueError):
            return math.inf

    def _collect(self) -> Iterator[Packs]:
        """Run the stream in this process, and yield its packs a file's worth at a time."""
        spec = replace(self.spec, pixels=False)
        steps = steps_from(spec, spec.start(), self.packs_per_step, epochs=1)
        gathered: list[Packs] = []
        fullness = 0.0
        for step in islice(steps, self.most_steps):
            gathered.append(step.packs)
            image_bytes = sum(image.nbytes for image in step.packs.images.values())
            fullness += step.info.tokens / _FILE_TOKENS + image_bytes / _FILE_IMAGE_BYTES
            if fullness >= 1:
                yield Packs.join(gathered)
                gathered = []
                fullness = 0.0
        if gathered:
            yield Packs.join(gathered)

    def _file(self, number: int) -> Location:
        return self.folder / f"{number:016}.arrow"
