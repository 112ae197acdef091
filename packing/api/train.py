"""`packing train`: checks the job, runs it on Ray Train, and tells the user how it went."""

from dataclasses import dataclass, field, replace
from typing import Any

from packing.api.report import report
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import check_exports, check_run_folder, describe_run, read_metrics
from packing.checkpoint.stamps import is_exported
from packing.checkpoint.tensor_store import TensorStore
from packing.config.loading import ConfigLike, load_config
from packing.core.console import notice, warn
from packing.exporting.model_folder import write_model
from packing.objectives.base import make_objective
from packing.runtime.cluster import cluster_placement, embedded_placement, has_cluster, ray_session
from packing.runtime.supervisor import Supervisor
from packing.runtime.visibility import refuse_job_folder
from packing.storage.location import Location
from packing.storage.lock import exclusive
from packing.stream.pack.output import describe_account
from packing.stream.remarks import announce, run_warnings
from packing.training.callbacks import check_callbacks
from packing.training.job import Job
from packing.training.schedule import batch_warnings, describe_batch, forecast_run, has_finished
from packing.training.start import as_begun, make_job, open_run_sources
from packing.training.trackers import Trackers, check_trackers


@dataclass(frozen=True)
class Result:
    run_dir: str
    model_dir: str | None  # None if a signal stopped the run
    steps: int
    tokens: int
    stopped_by: int | None  # a signal's number. The same call resumes the run.
    _folder: Location = field(repr=False)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return list(read_metrics(self._folder))

    def _repr_html_(self) -> str:
        return report(self._folder.uri)._repr_html_()


def train(config: ConfigLike, *overrides: str) -> Result:
    """Train a model, or resume. `config` is a YAML file or a dict, and each override is a "key=value"."""
    settings = load_config(config, overrides).with_code_loaded()
    folder = Location.of(settings.run.dir)
    refuse_job_folder(folder, "run.dir")
    check_run_folder(folder)
    check_trackers(settings)
    make_objective(settings.train)
    check_callbacks(settings.train.callbacks)
    embedded = None if has_cluster() else embedded_placement(settings)
    with exclusive(folder) as lease:
        latest = checkpoints.newest(folder)
        settings = as_begun(settings, latest)
        check_exports(folder, settings, begun=bool(latest))
        sources = open_run_sources(settings, latest)
        with ray_session() as start_ray:
            job = replace(make_job(settings, sources, latest), lease=lease)
            if earlier := latest or job.parent:
                announce_changes(settings, earlier, branch=not latest)
            if latest and has_finished(settings.train, latest) and _can_finish(job, latest):
                notice(f"The run in {folder} has already finished. Raise its limit to go on.")
                return _conclude(job, latest, None)
            run_id = describe_run(folder, settings)
            announce(job.spec, job.evaluation)
            notice(f"Schedule: {job.schedule}")
            examples, tokens = describe_batch(settings.train, job.spec)
            notice(f"Batch size: about {examples:,.0f} examples and {tokens:,.0f} tokens a step.")
            ahead = forecast_run(settings.train, job.spec, job.start)
            for line in run_warnings(job.spec, ahead) + batch_warnings(settings.train, job.schedule.steps, examples):
                warn(line)
            start_ray(embedded.total_cpus if embedded else 0)
            with Trackers(settings, folder, run_id) as trackers:
                supervisor = Supervisor(
                    job, embedded or cluster_placement(settings), "packing.training.loop:run", [trackers]
                )
                supervisor.run()
        last = checkpoints.newest(folder)
        assert last
        return _conclude(job, last, supervisor.signal)


def _exports(job: Job, last: Checkpoint) -> dict[str, tuple[Checkpoint, bool]]:
    """By folder: the checkpoint to export there, and whether as an adapter."""
    lora, best_step = job.config.model.lora, last.record["history"]["best_step"]
    as_adapter = bool(lora and not lora.merge)
    exports = {"adapter": (last, True)} if lora and lora.merge else {}
    exports["model"] = (last, as_adapter)
    for each in checkpoints.whole(job.folder) if job.config.run.keep_best else ():
        if each.step == best_step and (
            is_exported(job.folder / "best", each.record, as_adapter) or not each.fault(slice(None))
        ):
            return exports | {"best": (each, as_adapter)}
    return exports


def _can_finish(job: Job, last: Checkpoint) -> bool:
    lora = job.config.model.lora
    return is_exported(job.folder / "model", last.record, bool(lora and not lora.merge)) or not last.fault(slice(None))


def _conclude(job: Job, last: Checkpoint, signal: int | None) -> Result:
    cursor, model = last.cursor, job.folder / "model"
    limit = has_finished(job.config.train, last)
    by_callback = not limit and not signal
    exports = _exports(job, last) if limit or by_callback else {}
    for name, (checkpoint, adapter) in exports.items():  # here, once the GPUs have been given back
        if not is_exported(job.folder / name, checkpoint.record, adapter):
            job.confirm_lease()
            store, source = TensorStore(checkpoint.folder), job.model.source
            write_model(store, checkpoint.record, job.folder / name, adapter=adapter, source=source)
    ending = f"Reached {limit}" if limit else "Stopped" + " by a callback" * by_callback
    notice(
        f"{ending} after {cursor.step:,} steps: {cursor.documents:,} documents, "
        f"{cursor.tokens:,} tokens, {cursor.target_tokens:,} targets, "
        f"packs {cursor.tokens / (cursor.packs * job.config.data.seq_len):.2%} full."
    )
    notice(describe_account(job.spec, cursor.counts))
    history = last.record["history"]
    if history["skipped"]:
        why = "were spikes or not finite" if job.config.train.skip_spikes else "were not finite"
        notice(f"  {history['skipped']:,} steps {why}, and were skipped.")
    if history["best_step"]:
        notice(f"  The best evaluation loss was {history['best_loss']:.4f}, at step {history['best_step']:,}.")
    if "best" in exports:
        notice(f"The model of that step is in {job.folder / 'best'}")
    elif exports and job.config.run.keep_best:
        warn("No intact checkpoint has the best evaluation loss, so best/ is not written.")
    if exports:
        notice(f"The model is in {model}")
    if not limit:
        notice(f"Saved in {last.folder}. The same command resumes.")
    return Result(
        str(job.folder),
        str(model) if exports else None,
        cursor.step,
        cursor.tokens,
        signal,
        job.folder,
    )
