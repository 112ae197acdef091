"""`packing pack`: one epoch of packs, as parquet."""

import json
import math
import os
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from packing.api.load_config import load_config
from packing.checkpoint.record import PackProgress
from packing.checkpoint.upgrade import read_pack_progress
from packing.config.loading import ConfigLike
from packing.config.schema import Config
from packing.core.columns import LOSS_WEIGHTS
from packing.core.console import Progress, notice, warn
from packing.core.errors import PackingError, brief, whole_traceback
from packing.reports.pages import Shown
from packing.runtime.cluster import ray_session
from packing.runtime.pipeline import PIPELINE_ERRORS, ray_blocks
from packing.runtime.placement import Pool, pool_on_cluster, pool_on_this_machine
from packing.runtime.presence import has_cluster
from packing.runtime.visibility import (
    FIRST_CHECK_WAIT_S,
    VisibilityCheck,
    list_data_paths,
    marking_folder,
    refuse_job_folder,
)
from packing.sources.listing import MANIFEST, PACK_PROGRESS, PACKED_PART
from packing.storage.location import Location, is_partial, log_failure, writing_to
from packing.storage.lock import LOCK, Lease, exclusive
from packing.stream.cursor import Cursor, add_counts
from packing.stream.fingerprint import differences, fingerprint, keep_rates, pin_sources
from packing.stream.pack.account import describe_account, make_manifest
from packing.stream.pack.block_packer import in_stages
from packing.stream.pack.journal import Journal
from packing.stream.pack.output import PartWriter, cut_block, name_part, packs_table, split_into_rows
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.settings import NEW_STREAM
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.initial_model import with_initial_model

_SAVE_JOURNAL_EVERY_S = 10.0  # the most work that a killed command loses
_POLL_NODES_EVERY_S = 0.5
_LOGS = "_logs"  # readers of parquet skip a name that begins with an underscore
_BLOCKS_PER_INITIAL_ACTOR = 8
_MAX_INITIAL_ACTORS = 4


class Manifest(Shown):
    """The content of _manifest.json: the account of the rows and tokens that were packed."""

    page = "manifest"


def pack(config: ConfigLike, *overrides: str, out: str | os.PathLike[str], max_tokens: float | None = None) -> Manifest:
    """Write one epoch of packs to the folder `out`, as parquet.

    ```python
    manifest = packing.pack("my.yaml", out="packed/")
    ```

    If it is interrupted, the same call again finishes the folder. With `max_tokens`, the pack that reaches that number
    is the last. It returns the [manifest](outputs.md#the-manifest), as a page.
    """
    if max_tokens is not None and not (isinstance(max_tokens, int | float) and 1 <= max_tokens < math.inf):
        raise PackingError(f"--max-tokens should be a number from 1, not {max_tokens!r}.")
    settings = with_initial_model(load_config(config, overrides))
    folder = Location.of(out)
    refuse_job_folder(folder, "--out")

    data = settings.data
    conventions = NEW_STREAM
    if earlier := _read_progress(folder):
        data = pin_sources(data, earlier.stream, earlier.revisions)
        conventions = earlier.stream.conventions
    sources = open_sources(data, count_rows=True, conventions=conventions)
    local_pool = None if has_cluster() else pool_on_this_machine(data.actors)

    with ray_session() as connect:
        spec = replace(make_spec(data, sources, load_pretrained(settings), conventions), pixels=False)
        announce(spec)
        with exclusive(folder) as lease:
            output = _Output(spec, folder, lease, int(max_tokens) if max_tokens else None, _revisions_of(settings))
            connect(local_pool.most if local_pool else 0)
            # On this machine, `fill` replaces a dead actor by starting again. That spares the user the error which Ray
            # logs for every pool whose actors it may restart.
            pool = replace(local_pool, restart=False) if local_pool else pool_on_cluster(data.actors)
            if data.actors == "auto":
                pool = _start_larger(pool, spec)
            output.fill(pool, settings.run.max_failures)
            manifest = output.finish()

    notice(f"Packed {manifest['tokens']:,} tokens into {manifest['packs']:,} packs, {manifest['fill']:.2%} full.")
    notice(describe_account(output.spec, output.cursor.counts))
    notice(f"The packs are in {folder}")
    return Manifest(manifest)


def _revisions_of(settings: Config) -> list[str | None]:
    return [source.revision for source in settings.data.sources]


def _start_larger(pool: Pool, spec: StreamSpec) -> Pool:
    """Raise the pool's first size with the amount of data. Nothing else wants the CPUs, so it need not grow slowly."""
    blocks = int(spec.epoch.bytes) // spec.reading.block_bytes
    return replace(pool, least=min(pool.most, 1 + blocks // _BLOCKS_PER_INITIAL_ACTOR, _MAX_INITIAL_ACTORS))


def _read_progress(folder: Location) -> PackProgress | None:
    """Read how far an earlier attempt came. Returns None if the folder is free, and raises if it has anything else."""
    not_empty = f"{folder} already exists and is not empty. Delete it, or give another --out."
    if folder.is_file():
        raise PackingError(not_empty)
    names = [name for name in folder.children() if name != LOCK and not is_partial(name)]
    if not names:
        return None
    if MANIFEST in names:
        raise PackingError(f"{folder} already exists and holds a finished output. Delete it, or give another --out.")
    if PACK_PROGRESS not in names:
        raise PackingError(not_empty)
    try:
        return read_pack_progress(json.loads((folder / PACK_PROGRESS).read()))
    except ValueError:
        raise PackingError(
            f"{folder / PACK_PROGRESS} is damaged or from another version. Delete {folder} to start again."
        ) from None


class _Output:
    """The folder that is being filled. Its progress is saved as it goes, so that the same command can finish it.

    `cursor` and `part_count` move on only when a part file is complete. The open file's packs are in the journal, up to
    `journal_cursor`, and that file is written again from there after a failure. So where a file ends does not depend
    on timing or on restarts.
    """

    def __init__(
        self,
        spec: StreamSpec,
        folder: Location,
        lease: Lease | None,
        max_tokens: int | None,
        revisions: list[str | None],
    ) -> None:
        self.spec = spec
        self.folder = folder
        self.lease = lease
        self.max_tokens = max_tokens
        self.revisions = revisions

        self.cursor = spec.start()
        self.part_count = 0
        self.column_sets: list[list[str]] = []  # each distinct set of columns among the files
        self.writer = PartWriter(folder, spec)
        self.journal = Journal(folder)
        self.journal_cursor: Cursor | None = None

        earlier = _read_progress(folder)  # again, now that no other command can be writing here
        if earlier and (earlier.journal or self._list_parts()):
            self._resume(earlier)
        self.stream = fingerprint(self.spec)
        self._save_progress()

    def _resume(self, earlier: PackProgress) -> None:
        spec = keep_rates(earlier.stream, self.spec)
        changes = differences(earlier.stream, spec)
        if earlier.max_tokens != self.max_tokens:
            changes.append(f"--max-tokens was {earlier.max_tokens} and is now {self.max_tokens}")
        if changes and not self._list_parts():  # there is little to lose, so the config may change
            return
        if changes:
            raise PackingError(
                f"{self.folder} holds an unfinished output of another stream: {'; '.join(changes)}. "
                "Delete it, or give another --out."
            )
        for text in earlier.notices:
            notice(text)

        self.spec = spec
        self.cursor = earlier.cursor
        self.part_count = earlier.parts
        self.column_sets = list(earlier.columns)
        counted = {name_part(number) for number in range(self.part_count)}
        for name in self._list_parts():
            if name not in counted:  # its rows lie after the cursor
                (self.folder / name).delete()
        journal = Journal(self.folder, earlier.journal)
        if journal.is_intact():
            self.journal = journal
            self.journal_cursor = earlier.journal_cursor
        notice(f"Resuming after {self._saved_cursor.packs:,} packs.")

    @property
    def _saved_cursor(self) -> Cursor:
        """The place after the last pack that is saved, in a part file or in the journal."""
        return self.journal_cursor or self.cursor

    def _list_parts(self) -> list[str]:
        return [name for name in self.folder.children() if PACKED_PART.match(name)]

    @property
    def _has_weights(self) -> bool:
        return any(LOSS_WEIGHTS.name in columns for columns in self.column_sets)

    def _save_progress(self) -> None:
        progress = PackProgress(
            cursor=self.cursor,
            stream=self.stream,
            revisions=self.revisions,
            parts=self.part_count,
            columns=self.column_sets,
            max_tokens=self.max_tokens,
            journal=self.journal.digests,
            journal_cursor=self.journal_cursor,
        )
        with writing_to(self.folder):
            if self.lease:
                self.lease.confirm()
            (self.folder / PACK_PROGRESS).write(json.dumps(progress.to_stored()))
        self.saved_at = time.monotonic()

    def fill(self, pool: Pool, max_failures: int) -> None:
        """Write all the remaining packs. A pipeline that fails is started again, `max_failures` times in one place."""
        failures = 0
        with Progress() as progress, marking_folder(self.folder, "--out") as markers:
            visibility = VisibilityCheck(markers + list_data_paths(self.spec))
            visibility.poll(FIRST_CHECK_WAIT_S)
            while not self._is_end(self.cursor):
                start = self._saved_cursor.address
                try:
                    self._run_pipeline(pool, progress, visibility)
                except PIPELINE_ERRORS as error:
                    failures = 1 if self._saved_cursor.address > start else failures + 1
                    log_hint = log_failure(self.folder / _LOGS, whole_traceback(error))
                    cause = brief(getattr(error, "cause", None) or error) + log_hint  # a task's own error, if any
                    if failures > max_failures:
                        raise PackingError(f"Packing failed {failures} times in one place: {cause}") from error
                    warn(f"The pipeline failed, and starts again where it was: {cause}")

    def _is_end(self, cursor: Cursor) -> bool:
        return cursor.address.epoch > 0 or cursor.tokens >= (self.max_tokens or math.inf)

    def _run_pipeline(self, pool: Pool, progress: Progress, visibility: VisibilityCheck) -> None:
        """Start a pipeline at the cursor, and write its blocks until the end or until it fails."""
        spec = self.spec
        cursor = self._saved_cursor  # this one follows every block
        expected_tokens = max(min(spec.epoch.tokens, self.max_tokens or math.inf), 1)
        polled_at = time.monotonic()
        blocks = in_stages(spec, cursor, lambda address, _singles: ray_blocks(spec, address, epochs=1, pool=pool))
        self.writer = PartWriter(self.folder, spec)
        try:
            with closing(blocks), self.writer.open:  # an error discards the file that is open
                for table in self.journal.saved_tables():
                    self.writer.write(table, name_part(self.part_count))
                for block in blocks:
                    block = replace(block, packs=split_into_rows(block.packs, spec))
                    if self.max_tokens and cursor.tokens + len(block.packs.ids) > self.max_tokens:
                        block = cut_block(block, self.max_tokens - cursor.tokens)
                    cursor = self._write_block(block.count_free_tokens(spec.packing.seq_len), cursor)
                    progress.show(f"{cursor.packs:,} packs  {cursor.tokens:,} tokens", cursor.tokens / expected_tokens)
                    if time.monotonic() - polled_at > _POLL_NODES_EVERY_S:
                        visibility.poll()
                        polled_at = time.monotonic()
                    if self._is_end(cursor):
                        return
        finally:
            self.journal.discard_unsaved()

    def _write_block(self, block: PackedBlock, before: Cursor) -> Cursor:
        """Add a block's packs to the open file, and return the cursor after the block."""
        if len(block.packs):
            table = packs_table(block.packs, self.spec.sources, bool(self.spec.remarks.weighted) or self._has_weights)
            if self.writer.schema not in (None, table.schema):  # a column has appeared, and a file has one schema
                self._close_part(before)
            if table.column_names not in self.column_sets:
                self.column_sets.append(table.column_names)
            self.writer.write(table, name_part(self.part_count))
            self.journal.add(table)

        counts = add_counts(before.counts, block.counts)
        after = replace(
            before,
            address=block.following,
            packs=before.packs + len(block.packs),
            counts=counts,
            source_tokens={source.name: count.tokens for source, count in zip(self.spec.sources, counts, strict=True)},
        )
        if self.writer.full or self._is_end(after):
            self._close_part(after)
        elif time.monotonic() - self.saved_at >= _SAVE_JOURNAL_EVERY_S:
            self.journal.save()
            self.journal_cursor = after
            self._save_progress()
        return after

    def _close_part(self, cursor: Cursor) -> None:
        """Complete the open file, if there is one. `cursor` is the place after its last block."""
        was_open = self.writer.schema is not None
        self.writer.close()
        if was_open:
            self.part_count += 1
        self.cursor = cursor
        finished_journal = self.journal
        finished_journal.discard_unsaved()
        self.journal = Journal(self.folder)
        self.journal_cursor = None
        self._save_progress()
        if finished_journal.digests:
            finished_journal.delete()

    def finish(self) -> dict[str, Any]:
        """Give all files the same columns, write the manifest in place of the progress, and return the manifest."""
        if self.cursor.address.epoch:  # `max_tokens` may have stopped it before some source was read
            self.spec.require_yield(self.cursor.counts)
        manifest = make_manifest(self.spec, self.cursor.packs, self.cursor.counts)
        for name in self.folder.children():
            if is_partial(name):  # left by a command that was killed
                (self.folder / name).delete()
        self.journal.delete()
        if len(self.column_sets) > 1:
            for name in self._list_parts():
                self.writer.complete(name, self._has_weights)
        with writing_to(self.folder):
            (self.folder / MANIFEST).write(json.dumps(manifest, indent=2) + "\n", durable=True)
        (self.folder / PACK_PROGRESS).delete()
        return manifest
