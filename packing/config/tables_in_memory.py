"""Sources that are Python objects: each is written once to parquet, and is a path from then on."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.core.errors import PackingError, brief
from packing.storage.location import Location, scratch_folder, writing_to

_KINDS = (("pandas", "DataFrame"), ("pyarrow", "Table"), ("datasets", "Dataset"), ("ray.data", "Dataset"))
_BATCH_ROWS = 4096
_GROUP_BYTES = 16 << 20
_written: dict[tuple[int, Location], Location] = {}  # for objects that cannot change, while they live


def write_tables(tree: dict[str, Any]) -> None:
    """Replace each such source in an unvalidated config tree."""
    data = tree["data"]
    for key in ("sources", "eval") if isinstance(data, dict) else ():
        if _kind(data.get(key)):
            data[key] = [data[key]]
        entries = data.get(key)
        for index, entry in enumerate(entries if isinstance(entries, list) else ()):
            source = entry if isinstance(entry, dict) else {"path": entry}
            if kind := _kind(source.get("path")):
                try:
                    file = _file_of(source["path"], kind, _folder(tree))
                except (pa.ArrowException, ValueError, TypeError) as error:
                    raise PackingError(f"data.{key}.{index} cannot be written as parquet: {brief(error)}") from None
                entries[index] = {**source, "path": file.uri}


def _kind(value: Any) -> str | None:
    return next(
        (module for module, name in _KINDS if isinstance(value, getattr(sys.modules.get(module), name, ()))), None
    )


def _folder(tree: dict[str, Any]) -> Location:
    """Somewhere that the cluster can see."""
    ray = sys.modules.get("ray")
    many_nodes = os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized() and len(ray.nodes()) > 1)
    run_dir = tree["run"].get("dir", "runs/example") if many_nodes and isinstance(tree["run"], dict) else None
    return scratch_folder(tree["data"].get("cache_dir") or run_dir) / "tables"


def _file_of(table: Any, kind: str, folder: Location) -> Location:
    """Named by its content, so that the same rows are the same data to a run that resumes."""
    key = (id(table), folder)
    if key in _written and _written[key].exists():
        return _written[key]
    with writing_to(folder), tempfile.TemporaryFile() as spool:
        _write(_batches(table, kind), spool)
        spool.seek(0)
        state = xxhash.xxh3_128()
        while data := spool.read(1 << 24):
            state.update(data)
        file = folder / state.hexdigest() / "table.parquet"
        if not file.exists():
            spool.seek(0)
            with file.create() as sink:
                shutil.copyfileobj(spool, sink)
    if kind != "pandas":
        _written[key] = file
        weakref.finalize(table, _written.pop, key, None)
    return file


def _batches(table: Any, kind: str) -> Iterator[pa.Table]:
    if kind == "datasets":
        return table.with_format("arrow").iter(_BATCH_ROWS)
    if kind == "ray.data":
        return _in_order(table)
    whole = pa.Table.from_pandas(table, preserve_index=False) if kind == "pandas" else table
    return (whole.slice(at, _BATCH_ROWS) for at in range(0, len(whole), _BATCH_ROWS))


def _in_order(dataset: Any) -> Iterator[pa.Table]:
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow")
    finally:
        options.preserve_order = before


def _write(batches: Iterator[pa.Table], sink: Any) -> None:
    first = next(batches, None)
    if first is None:
        raise ValueError("it has no rows")
    schema, held = first.schema.remove_metadata(), [first]
    with pq.ParquetWriter(sink, schema) as writer:
        for batch in chain(batches, [None]):
            if batch is None or sum(each.nbytes for each in held) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(each.cast(schema) for each in held).combine_chunks())
                held = []
            held.append(batch)
