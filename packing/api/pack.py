"""`packing pack`: one epoch of packs, as parquet."""

import json
import math
import os
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from packing.config.loading import ConfigLike, load_config
from packing.config.schema import Config
from packing.core.console import Progress, notice, warn
from packing.core.errors import PackingError, brief, whole_traceback
from packing.core.tokens import WEIGHTS
from packing.reports.pages import Shown
from packing.runtime.cluster import has_cluster, ray_session
from packing.runtime.pipeline import PIPELINE_ERRORS, ray_blocks
from packing.runtime.placement import Pool, pool_on_cluster, pool_on_this_machine
from packing.runtime.visibility import VisibilityCheck, list_data_paths, marking_folder, refuse_job_folder
from packing.sources.listing import MANIFEST, PACK_FORMAT_VERSION, PACK_PROGRESS, PACKED_PART
from packing.storage.location import Location, is_partial, log_failure, writing_to
from packing.storage.lock import LOCK, Lease, exclusive
from packing.stream.cursor import Cursor, add_counts
from packing.stream.pack.block_packer import in_stages
from packing.stream.pack.output import PartWriter, cut_block, describe_account, make_manifest, packs_table
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.spec import StreamSpec, differences, fingerprint, pinned
from packing.stream.startup import make_spec, with_plan_of
from packing.stream.version1.upgrade import sample_is_corrected
from packing.tokenization.pretrained import load_pretrained

_RECORD_EVERY_S = 0.5
_VERSION_1 = ["input_ids", "labels", "seq_lengths", "sources", "files", "rows"]
_LOGS = "_logs"  # readers of parquet skip such a name


class Manifest(Shown):
    page = "manifest"


def pack(config: ConfigLike, *overrides: str, out: str | os.PathLike[str], max_tokens: float | None = None) -> Manifest:
    """Write one epoch of packs to the folder `out`, or finish doing so, and return its manifest.

    `config` is a YAML file or a dict, and each override is a "key=value".
    The pack that reaches `max_tokens` is the last.
    """
    if max_tokens is not None and not (isinstance(max_tokens, int | float) and 1 <= max_tokens < math.inf):
        raise PackingError(f"--max-tokens should be a number from 1, not {max_tokens!r}.")
    settings = load_config(config, overrides)
    folder = Location.of(out)
    refuse_job_folder(folder, "--out")
    record = _unfinished(folder)
    data = pinned(settings.data, record["stream"], record["revisions"]) if record else settings.data
    sources = open_sources(data, count_rows=True)
    embedded = None if has_cluster() else pool_on_this_machine(data.actors)
    with ray_session() as start_ray:
        spec = replace(make_spec(data, sources, load_pretrained(settings)), pixels=False)
        announce(spec)
        with exclusive(folder) as lease:
            output = _Output(settings, spec, folder, lease, int(max_tokens) if max_tokens else None)
            start_ray(embedded.most if embedded else 0)
            pool = embedded or pool_on_cluster(data.actors)
            if data.actors == "auto":  # nothing else wants the CPUs, so do not wait for the pool to grow
                blocks = int(spec.epoch.bytes) // data.block_bytes
                pool = Pool(min(pool.most, 1 + blocks // 8, 4), pool.most)
            output.fill(replace(pool, restart=not embedded))
            manifest = output.finish()
    notice(f"Packed {manifest['tokens']:,} tokens into {manifest['packs']:,} packs, {manifest['fill']:.2%} full.")
    notice(describe_account(output.spec, output.cursor.counts))
    notice(f"The packs are in {folder}")
    return Manifest(manifest)


def _unfinished(folder: Location) -> dict[str, Any] | None:
    """The record of an earlier attempt, or None if the folder is free."""
    names = [] if folder.is_file() else [name for name in folder.children() if name != LOCK and not is_partial(name)]
    if MANIFEST in names:
        raise PackingError(f"{folder} already exists and holds a finished output. Delete it, or give another --out.")
    if PACK_PROGRESS not in names:
        if names or folder.is_file():
            raise PackingError(f"{folder} already exists and is not empty. Delete it, or give another --out.")
        return None
    try:
        record = json.loads((folder / PACK_PROGRESS).read())
        if record["format_version"] == PACK_FORMAT_VERSION:
            return record
    except (ValueError, KeyError):
        pass
    raise PackingError(f"{folder / PACK_PROGRESS} is damaged or from another version. Delete {folder} to start again.")


class _Output:
    """Blocks after the recorded cursor may already have their files. They are written again, the same."""

    def __init__(
        self, config: Config, spec: StreamSpec, folder: Location, lease: Lease | None, max_tokens: int | None
    ) -> None:
        self.config, self.spec, self.folder, self.lease, self.max_tokens = config, spec, folder, lease, max_tokens
        self.cursor, self.parts, self.writer = (
            spec.start(),
            0,
            PartWriter(folder, spec),
        )  # the cursor follows whole files
        self.columns: list[list[str]] = []  # each set of them that a file has
        record = _unfinished(folder)
        if record and self._parts():  # else there is nothing to keep
            self._resume(record)
        self.stream = fingerprint(self.spec)
        self.record()

    def _resume(self, record: dict[str, Any]) -> None:
        kept = with_plan_of(record["stream"], self.spec)
        changed = differences(record["stream"], kept)
        if record.get("max_tokens") != self.max_tokens:
            changed.append(f"--max-tokens was {record.get('max_tokens')} and is now {self.max_tokens}")
        if changed:
            raise PackingError(
                f"{self.folder} holds an unfinished output of another stream: {'; '.join(changed)}. "
                "Delete it, or give another --out."
            )
        if "readers" not in record["stream"] and sample_is_corrected(self.spec):
            notice(
                "These packs were begun by a release that gave some rows wrong tokens. They are made again, corrected."
            )
            for name in self._parts():
                (self.folder / name).delete()
            return
        self.cursor, self.columns = Cursor.from_json(record["cursor"]), record.get("columns", [_VERSION_1])
        self.spec, self.parts = kept, record.get("parts", 0)
        notice(f"Resuming after {self.cursor.packs:,} packs.")

    def _parts(self) -> list[str]:
        return list(filter(PACKED_PART.match, self.folder.children()))

    def record(self) -> None:
        record = {
            "format_version": PACK_FORMAT_VERSION,
            "cursor": self.cursor.to_json(),
            "stream": self.stream,
            "columns": self.columns,
            "parts": self.parts,
            "max_tokens": self.max_tokens,
            "revisions": [source.revision for source in self.config.data.sources],
        }
        with writing_to(self.folder):
            if self.lease:
                self.lease.confirm()
            (self.folder / PACK_PROGRESS).write(json.dumps(record))
        self.recorded_at = time.monotonic()

    def fill(self, pool: Pool) -> None:
        failures = 0
        with Progress() as progress, marking_folder(self.folder, "--out") as needed:
            self.visibility = VisibilityCheck(needed + list_data_paths(self.spec))
            self.visibility.poll(wait_s=30)
            while not self._ends(self.cursor):
                before = self.cursor.address
                try:
                    self._write_blocks(pool, progress)
                except PIPELINE_ERRORS as error:
                    failures = 1 if self.cursor.address > before else failures + 1
                    cause = brief(getattr(error, "cause", None) or error) + log_failure(
                        self.folder / _LOGS, whole_traceback(error)
                    )
                    if failures > self.config.run.max_failures:
                        raise PackingError(f"Packing failed {failures} times in one place: {cause}") from error
                    warn(f"The pipeline failed, and starts again where it was: {cause}")

    def _ends(self, cursor: Cursor) -> bool:
        return cursor.address.epoch > 0 or cursor.tokens >= (self.max_tokens or math.inf)

    def _write_blocks(self, pool: Pool, progress: Progress) -> None:
        spec, cursor, looked_at = self.spec, self.cursor, time.monotonic()
        blocks = in_stages(spec, cursor, lambda address, _: ray_blocks(spec, address, 1, pool))
        self.writer = PartWriter(self.folder, spec)
        try:
            with closing(blocks), self.writer.open:
                for block in blocks:
                    if self.max_tokens and cursor.tokens + len(block.packs.ids) > self.max_tokens:
                        block = cut_block(block, self.max_tokens - cursor.tokens)
                    cursor = self._write(block, cursor)
                    total = min(spec.epoch.tokens, self.max_tokens or math.inf)
                    progress.show(f"{cursor.packs:,} packs  {cursor.tokens:,} tokens", cursor.tokens / max(total, 1))
                    if time.monotonic() - looked_at > _RECORD_EVERY_S:
                        self.visibility.poll()
                        looked_at = time.monotonic()
                    if self._ends(cursor):
                        return
        finally:
            self.record()

    def _write(self, block: PackedBlock, cursor: Cursor) -> Cursor:
        by_block = self.spec.config.version == 1  # as that version named its files
        if len(block.packs):
            weighted = bool(self.spec.remarks.weighted) or any(WEIGHTS in each for each in self.columns)
            table = packs_table(block.packs, self.spec.sources, weighted)
            if self.writer.schema not in (None, table.schema):
                self._close_part(cursor)
            self.columns += [table.column_names] * (table.column_names not in self.columns)
            numbers = block.address.key[1:] if by_block else divmod(self.parts, 10**6)
            self.writer.write(table, "part-{:06}-{:06}.parquet".format(*numbers))
        counts, packs = add_counts(cursor.counts, block.counts), cursor.packs + len(block.packs)
        tokens = {source.name: each.tokens for source, each in zip(self.spec.sources, counts, strict=True)}
        cursor = replace(cursor, address=block.following, packs=packs, counts=counts, source_tokens=tokens)
        if by_block or self.writer.full or self._ends(cursor):
            self._close_part(cursor)
        return cursor

    def _close_part(self, cursor: Cursor) -> None:
        self.parts += self.writer.schema is not None
        self.writer.close()
        self.cursor = cursor
        if time.monotonic() - self.recorded_at > _RECORD_EVERY_S:
            self.record()

    def finish(self) -> dict[str, Any]:
        if self.cursor.address.epoch:
            self.spec.require_yield(self.cursor.counts)
        manifest = make_manifest(self.spec, self.cursor.packs, self.cursor.counts)
        for name in filter(is_partial, self.folder.children()):  # left by a command that was killed
            (self.folder / name).delete()
        if len(self.columns) > 1 or self.columns == [_VERSION_1]:
            for name in self._parts():
                self.writer.complete(name, any(WEIGHTS in each for each in self.columns))
        with writing_to(self.folder):
            (self.folder / MANIFEST).write(json.dumps(manifest, indent=2) + "\n", durable=True)
        (self.folder / PACK_PROGRESS).delete()
        return manifest
