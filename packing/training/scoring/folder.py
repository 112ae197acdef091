"""The driver's part in the output folder: refusing one that holds something else, resuming it, and finishing it."""

import json
from dataclasses import replace
from typing import Any

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.sources.listing import MANIFEST, PACK_FORMAT_VERSION, PACKED_PART, SCORE_PROGRESS
from packing.storage.location import Location, is_partial, writing_to
from packing.storage.lock import LOCK
from packing.stream.fingerprint import differences, fingerprint, keep_rates
from packing.training.job.scoring import ScoringJob
from packing.training.scoring.progress import ScoreProgress, Sums, read_progress

# Readers of parquet skip a name that begins with an underscore.
SCRATCH = "_scratch"
LOGS = "_logs"


def find_earlier(out: Location) -> ScoreProgress | None:
    """Return how far an earlier command came, or None if it scored nothing. Raises if `out` holds anything else."""
    names = [] if out.is_file() else [name for name in out.children() if not is_partial(name)]
    if SCORE_PROGRESS in names:
        progress = read_progress(out)
        return progress if progress.has_begun else None
    if out.is_file() or set(names) - {LOCK, SCRATCH, LOGS}:
        raise PackingError(f"{out} already exists and is not empty. Delete it, or give another --out.")
    return None


def begin(job: ScoringJob, revisions: list[str | None]) -> None:
    """Save the progress of a job that has scored nothing yet."""
    if job.out:
        for name in job.out.children():
            if PACKED_PART.match(name):  # written just before a kill, perhaps under another config
                (job.out / name).delete()
    progress = ScoreProgress(
        cursor=job.start,
        stream=fingerprint(job.spec),
        revisions=revisions,
        scorer=job.describe_scorer(),
        sums=(Sums(),) * len(job.spec.names),
    )
    progress.save(job.progress_folder)


def resume(job: ScoringJob, earlier: ScoreProgress) -> ScoringJob:
    """Return the job with the stream that it began with. Raises if it would score other rows, or in another way."""
    spec = keep_rates(earlier.stream, job.spec)
    changes = [f"{name} differs" for name, value in job.describe_scorer().items() if earlier.scorer.get(name) != value]
    changes += differences(earlier.stream, spec)
    for was, source in zip(earlier.stream.sources, spec.sources, strict=False):
        if was.name != source.name:
            changes.append(f"the source '{was.name}' is now named '{source.name}'")
    if changes:
        raise PackingError(
            f"{job.out} holds the scores of another config or model: {'; '.join(changes)}. "
            "Delete it, or give another --out."
        )
    rows = sum(counts.rows for counts in earlier.cursor.counts)
    notice(f"{job.out} has been finished already." if earlier.is_finished else f"Resuming after {rows:,} rows.")
    return replace(job, spec=spec)


def finish(out: Location, summary: dict[str, Any]) -> None:
    """Write the manifest, which marks the folder as complete."""
    for name in out.children():
        if is_partial(name):  # left by a command that was killed
            (out / name).delete()
    with writing_to(out):
        manifest = {"format_version": PACK_FORMAT_VERSION, **summary}
        (out / MANIFEST).write(json.dumps(manifest, indent=2) + "\n", durable=True)
