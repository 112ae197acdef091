"""Sources that are Python objects: each is written once to a file, and is a path from then on."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.config.listed_rows import ListedRows
from packing.core.errors import PackingError, brief
from packing.storage.location import Location, writing_to
from packing.storage.scratch import scratch_folder

_TABLE_CLASSES = {"pandas": "DataFrame", "pyarrow": "Table", "datasets": "Dataset", "ray.data": "Dataset"}  # by module
_BATCH_ROWS = 4096
_ROW_GROUP_BYTES = 16 << 20
# The files of tables that cannot change, by each one's id and folder, for as long as the table lives.
_written: dict[tuple[int, Location], Location] = {}


def write_tables(tree: dict[str, Any]) -> None:
    """In a config tree that is not yet validated, replace each source that is a table by the path of its file."""
    data = tree["data"]
    if not isinstance(data, dict):
        return
    for key in ("sources", "eval"):
        if _library_of(data.get(key)) or isinstance(data.get(key), dict):
            data[key] = [data[key]]
        entries = data.get(key)
        if not isinstance(entries, list):
            continue
        for index, entry in enumerate(entries):
            source = entry if isinstance(entry, dict) else {"path": entry}
            if isinstance(source.get("path"), ListedRows):
                write = partial(source["path"].write, key=f"data.{key}.{index}")
                entries[index] = {**source, "path": _store(write, _shared_folder(tree), "rows.jsonl").uri}
            elif library := _library_of(source.get("path")):
                try:
                    file = _write_once(source["path"], library, _shared_folder(tree))
                except (pa.ArrowException, ValueError, TypeError) as error:
                    raise PackingError(f"data.{key}.{index} cannot be written as parquet: {brief(error)}") from None
                entries[index] = {**source, "path": file.uri}


def _library_of(value: Any) -> str | None:
    """Return the module that a table comes from, or None for what is no table. Nothing is imported for that."""
    for module, class_name in _TABLE_CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(module), class_name, ())):
            return module
    return None


def _shared_folder(tree: dict[str, Any]) -> Location:
    """Return a folder that every node of the cluster can see."""
    ray = sys.modules.get("ray")
    may_have_other_nodes = os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized() and len(ray.nodes()) > 1)
    run_dir = None
    if may_have_other_nodes and isinstance(tree["run"], dict):
        run_dir = tree["run"].get("dir", "runs/example")
    return scratch_folder(tree["data"].get("cache_dir") or run_dir) / "tables"


def _write_once(table: Any, library: str, folder: Location) -> Location:
    key = (id(table), folder)
    if key in _written and _written[key].exists() and not _has_transform(table, library):
        return _written[key]
    file = _store(partial(_write_parquet, _batches_of(table, library)), folder, "table.parquet")
    if library != "pandas" and not _has_transform(table, library):  # those can change in place
        _written[key] = file
        weakref.finalize(table, _written.pop, key, None)
    return file


def _store(write: Callable[[IO[bytes]], None], folder: Location, name: str) -> Location:
    """Write a file in a folder that is named by its content, so that the same rows are the same data on resuming."""
    with writing_to(folder), tempfile.TemporaryFile() as spool:
        write(spool)
        spool.seek(0)
        checksum = xxhash.xxh3_128()
        while data := spool.read(1 << 24):
            checksum.update(data)
        file = folder / checksum.hexdigest() / name
        if not file.exists():
            spool.seek(0)
            with file.create(private=True) as sink:
                shutil.copyfileobj(spool, sink)
    return file


def _has_transform(table: Any, library: str) -> bool:
    """Tell whether a `datasets.Dataset` has a function from `with_transform`, which another format would discard."""
    return library == "datasets" and table.format["type"] == "custom"


def _batches_of(table: Any, library: str) -> Iterator[pa.Table]:
    if _has_transform(table, library):
        return (pa.table(dict(columns)) for columns in table.iter(_BATCH_ROWS))
    if library == "datasets":
        return table.with_format("arrow").iter(_BATCH_ROWS)
    if library == "ray.data":
        return _ray_batches_in_order(table)
    if library == "pandas":
        table = pa.Table.from_pandas(table, preserve_index=False)
    return (table.slice(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))


def _ray_batches_in_order(dataset: Any) -> Iterator[pa.Table]:
    options = dataset.context.execution_options
    preserved_order = options.preserve_order
    options.preserve_order = True
    try:
        yield from dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow")
    finally:
        options.preserve_order = preserved_order


def _write_parquet(batches: Iterator[pa.Table], sink: IO[bytes]) -> None:
    first = next(batches, None)
    if first is None:
        raise ValueError("it has no rows")
    schema = first.schema.remove_metadata()

    def as_row_group(parts: list[pa.Table]) -> pa.Table:
        return pa.concat_tables(part.cast(schema) for part in parts).combine_chunks()

    with pq.ParquetWriter(sink, schema) as writer:
        pending = [first]
        for batch in batches:
            if sum(part.nbytes for part in pending) >= _ROW_GROUP_BYTES:
                writer.write_table(as_row_group(pending))
                pending = []
            pending.append(batch)
        writer.write_table(as_row_group(pending))
