"""`packing score`: a model's log-probabilities or rewards for every row, with no training."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from packing.api.load_config import load_config
from packing.checkpoint.run_folder import LOGS as RUN_LOGS
from packing.config.loading import ConfigLike
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.named_model import resolve_model
from packing.reports.pages import Shown
from packing.runtime.cluster import ray_session
from packing.runtime.placement import Demand, place_on_cluster, place_on_this_machine
from packing.runtime.presence import has_cluster
from packing.runtime.ray_train.supervisor import Patience, Supervisor
from packing.runtime.visibility import refuse_job_folder
from packing.storage.location import Location
from packing.storage.lock import exclusive
from packing.stream.fingerprint import pin_sources
from packing.stream.pack.account import describe_account
from packing.stream.remarks import announce
from packing.stream.settings import NEW_STREAM
from packing.training.job.scoring import ScoringJob, for_scoring, load_scorer, make_scoring_job, open_scored_sources
from packing.training.scoring import folder as output_folder
from packing.training.scoring.progress import read_progress
from packing.training.scoring.summary import summarise

_SCORING_WORKER = "packing.training.scoring.worker:run"

# Runs the job's workers, and returns the number of the signal that stopped them, if one did.
RunWorkers = Callable[[ScoringJob], int | None]


class Scores(Shown):
    """The result of `score`: the figures and the account of rows, in all and under `sources`."""

    page = "scores"


def score(
    config: ConfigLike, *overrides: str, out: str | os.PathLike[str] | None = None, top_k: int | None = None
) -> Scores:
    """Run a model over the data without training, to evaluate it or to write each row's scores.

    ```python
    packing.score("my.yaml", "model.name=runs/first")["sources"]["wiki"]["bits_per_byte"]
    packing.score("my.yaml", out="scores/", top_k=32)
    ```

    With `out`, every row of `data.sources` is scored and written to that folder, and the same call again resumes.
    `top_k` also writes that many likeliest tokens for each target. Without `out`, the data is `data.eval` and the
    held-out rows, if there are any. See [Scoring](scoring.md).

    It returns a page with these keys:

    - `loss`, `perplexity`, `bits_per_byte`: over all targets. Each is `None` if there is nothing to divide by.
    - `mean_reward`, `reward_accuracy`: a reward model gives these in place of the three above. The accuracy is over
      pairs, and is `None` if the data has none.
    - `segments`, `target_tokens`, `rows`, `scored_rows` and the other counts of
      [what became of the rows](scoring.md#check-that-no-rows-are-missing).
    - `sources`: the same figures for each source, by its name.
    - `out`: the folder, or `None`.
    - `stopped_by`: the number of the signal that stopped it early, or `None`. The figures then cover the rows so far.
    """
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise PackingError(f"--top-k should be a whole number from 1, not {top_k!r}.")
    if top_k and out is None:
        raise PackingError("--top-k needs --out, the folder to write them to.")
    settings = load_config(config, overrides).with_code_loaded()
    out_folder = None if out is None else Location.of(out)
    demand = replace(Demand.from_config(settings), most_packs=sys.maxsize)  # a step grows with the workers
    local_placement = None if has_cluster() else place_on_this_machine(demand)

    with ray_session() as connect:

        def run_workers(job: ScoringJob) -> int | None:
            connect(local_placement.total_cpus if local_placement else 0)
            placement = local_placement or place_on_cluster(demand)
            supervisor = Supervisor(
                job=job.for_workers(placement.max_workers),
                placement=placement,
                entry=_SCORING_WORKER,
                patience=Patience.from_config(settings.run),
                logs=out_folder / output_folder.LOGS if out_folder else Location.of(settings.run.dir) / RUN_LOGS,
                activity="Scoring",
                folder_setting="--out" if out_folder else "run.dir",
            )
            return supervisor.run().stopped_by

        return score_with(run_workers, settings, out_folder, top_k, on_one_machine=bool(local_placement))


def score_with(
    run_workers: RunWorkers, settings: Config, out: Location | None, top_k: int | None, on_one_machine: bool
) -> Scores:
    """Do all of `score` that needs no Ray."""
    with ExitStack() as stack:
        lease = None
        earlier = None
        local_scratch = Location.of(stack.enter_context(tempfile.TemporaryDirectory()))
        if out:
            refuse_job_folder(out, "--out")
            output_folder.find_earlier(out)  # before the lock is put into a folder that may be the user's
            lease = stack.enter_context(exclusive(out))
            earlier = output_folder.find_earlier(out)
            scratch = out / output_folder.SCRATCH
        elif on_one_machine:
            scratch = local_scratch
        else:
            scratch = Location.of(settings.run.dir) / f".score-{uuid.uuid4().hex[:8]}"
            refuse_job_folder(scratch, "run.dir")
        stack.callback(scratch.delete)

        model_scratch = Path((scratch if scratch.is_local else local_scratch).path, "model")
        config = for_scoring(settings, top_k)
        data = pin_sources(config.data, earlier.stream, earlier.revisions) if earlier else config.data
        conventions = earlier.stream.conventions if earlier else NEW_STREAM
        config = config.model_copy(update={"model": resolve_model(config.model, model_scratch), "data": data})
        config, pretrained = load_scorer(config, top_k)
        sources = open_scored_sources(
            data, conventions, writes_rows=bool(out), gives_rewards=pretrained.source.score_head
        )
        job = make_scoring_job(config, pretrained, sources, conventions, folder=scratch, out=out, top_k=top_k)
        job = replace(job, lease=lease)
        announce(job.spec)
        if earlier:
            job = output_folder.resume(job, earlier)
        else:
            output_folder.begin(job, revisions=[source.revision for source in settings.data.sources])

        stopped_by = None if earlier and earlier.is_finished else run_workers(job)
        return _conclude(job, stopped_by)


def _conclude(job: ScoringJob, stopped_by: int | None) -> Scores:
    progress = read_progress(job.progress_folder)
    summary = summarise(job.spec, progress, job.gives_rewards)
    notice(f"Scored {summary['scored_rows']:,} of {summary['rows']:,} rows read, with {summary['tokens']:,} tokens.")
    notice(describe_account(job.spec, progress.cursor.counts))
    if not progress.is_finished:
        notice("Stopped before the end." + (" The same command resumes." if job.out else ""))
    elif job.out:
        output_folder.finish(job.out, summary)
        notice(f"The scores are in {job.out}")
    out = str(job.out) if job.out else None
    return Scores(summary, out=out, stopped_by=None if progress.is_finished else stopped_by)
