"""Saving a large tensor in pieces, so that neither a file nor the memory to write or read it grows with the tensor.

To torch.distributed.checkpoint (DCP) each piece is one more shard, so any reader of DCP puts them together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

Box = tuple[slice, ...]  # a part of a tensor, with a slice for each dimension


class PiecePlanner(dcp.DefaultSavePlanner):
    """Plans a save in which each of this rank's tensors or shards that is over `piece_bytes` is cut up."""

    def __init__(self, piece_bytes: int) -> None:
        super().__init__()
        self._piece_bytes = piece_bytes
        self._pieces: dict[MetadataIndex, tuple[MetadataIndex, Box]] = {}  # each one's shard, and its place in that

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[piece for item in plan.items for piece in self._split_item(item)])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        if index not in self._pieces:
            return super().lookup_object(index)
        shard_index, box = self._pieces[index]
        return super().lookup_object(shard_index)[box]

    def _split_item(self, item: dcp.WriteItem) -> Iterator[dcp.WriteItem]:
        assert item.tensor_data
        shard = item.tensor_data.chunk
        most_elements = self._piece_bytes // item.tensor_data.properties.dtype.itemsize
        if shard.sizes.numel() <= most_elements:
            yield item
            return
        for box in _split_shape(shard.sizes, most_elements):
            offsets = torch.Size(offset + span.start for offset, span in zip(shard.offsets, box, strict=True))
            sizes = torch.Size(span.stop - span.start for span in box)
            index = MetadataIndex(item.index.fqn, offsets)
            self._pieces[index] = (item.index, box)
            tensor_data = replace(item.tensor_data, chunk=dcp.ChunkStorageMetadata(offsets, sizes))
            yield replace(item, index=index, type=WriteItemType.SHARD, tensor_data=tensor_data)


def _split_shape(shape: Sequence[int], most_elements: int) -> Iterator[Box]:
    """Cover a shape with boxes of whole rows. A row that is too large by itself, such as an expert, is cut too."""
    rows, *row_shape = shape
    rows_per_box = most_elements // math.prod(row_shape)
    if rows_per_box == 0:
        for row in range(rows):
            for box in _split_shape(row_shape, most_elements):
                yield (slice(row, row + 1), *box)
        return
    whole_row = [slice(0, size) for size in row_shape]
    for start in range(0, rows, rows_per_box):
        yield (slice(start, min(start + rows_per_box, rows)), *whole_row)
