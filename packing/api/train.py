"""`packing train`: checks the job, runs it on Ray Train, exports the model, and tells the user how it went."""

from dataclasses import dataclass, field, replace
from typing import Any

from packing.api.load_config import load_config
from packing.api.report import report
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.metrics_log import read_metrics
from packing.checkpoint.run_folder import check_run_folder, refuse_overwriting, write_run_files
from packing.checkpoint.stamps import is_exported, read_stamp
from packing.checkpoint.tensor_store import TensorStore
from packing.config.loading import ConfigLike
from packing.config.schema import Config
from packing.core.console import notice, notice_if_slow, warn
from packing.exporting.model_folder import write_model
from packing.exporting.serving import serving_advice
from packing.runtime.cluster import ray_session
from packing.runtime.placement import Demand, place_on_cluster, place_on_this_machine
from packing.runtime.presence import has_cluster
from packing.runtime.ray_train.supervisor import Patience, Supervisor
from packing.runtime.visibility import refuse_job_folder
from packing.storage.location import Location
from packing.storage.lock import exclusive
from packing.stream.pack.account import describe_account
from packing.stream.remarks import announce, check_ratings, run_warnings
from packing.training.callbacks.user import check_callbacks
from packing.training.job.extras import check_extras
from packing.training.job.job import Job
from packing.training.job.run_length import batch_warnings, describe_batch, forecast_run
from packing.training.job.start import as_begun, make_job, open_run_sources
from packing.training.trackers import TrackedRun, Trackers, check_trackers

_TRAINING_LOOP = "packing.training.loop:run"
_ALL_FILES = slice(None)  # of a checkpoint, to be checked for damage


@dataclass(frozen=True)
class Result:
    """What `train` returns. A notebook shows it as the run's report."""

    run_dir: str
    model_dir: str | None  # None if a signal stopped the run
    steps: int
    tokens: int
    stopped_by: int | None  # a signal's number. The same call resumes the run.
    _folder: Location = field(repr=False)  # `run_dir` lacks any password of the URI

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return list(read_metrics(self._folder))

    def _repr_html_(self) -> str:
        return report(self._folder.uri)._repr_html_()


def train(config: ConfigLike, *overrides: str) -> Result:
    """Train a model, or resume the run in `run.dir`.

    ```python
    result = packing.train("my.yaml", "train.lr=1e-4")
    print(result.model_dir, result.metrics[-1]["loss"])
    ```

    After Ctrl-C or SIGTERM, it saves a checkpoint and returns. See [Training](training.md) and [Resuming](resume.md).

    In Jupyter, the result displays as the run's `report`. It has these attributes:

    - `run_dir`: the run's folder.
    - `model_dir`: the final model's folder, or `None` if a signal stopped the run.
    - `steps`, `tokens`: how much the run has trained, including before any resume.
    - `stopped_by`: the number of the signal that stopped the run, or `None`.
    - `metrics`: the lines of `metrics.jsonl`, as a list of dicts.
    """
    # All that can be checked without Ray comes first, so that a mistake shows in seconds.
    settings = load_config(config, overrides).with_code_loaded()
    folder = Location.of(settings.run.dir)
    _check_settings(settings, folder)
    local_placement = None if has_cluster() else place_on_this_machine(Demand.from_config(settings))

    with exclusive(folder) as lease:
        latest = checkpoints.newest(folder)
        settings = as_begun(settings, latest)
        _check_exports(settings, folder, has_checkpoint=bool(latest))
        with notice_if_slow("Opening the data..."):  # a wrong path is reported at once, and stands alone
            sources = open_run_sources(settings, latest)
        with ray_session() as connect:
            notice("Loading the tokenizer, and checking a sample of the data...")
            job = replace(make_job(settings, sources, latest), lease=lease)
            if origin := latest or job.parent:
                history, _ = job.history_of(latest)
                announce_changes(job.config, origin, branch=not latest, history=history)
            if latest and job.has_finished(latest) and _can_export(job, latest):
                notice(f"The run in {folder} has already finished. Raise its limit to go on.")
                return _conclude(job, latest, stopped_by=None)
            if local_placement:  # a cluster's workers may have libraries that the driver lacks
                check_extras(job.config)
            _announce_job(job, asked=settings)
            run_id = write_run_files(folder, job.resolved_config)

            connect(local_placement.total_cpus if local_placement else 0)
            placement = local_placement or place_on_cluster(Demand.from_config(settings))
            patience = Patience.from_config(settings.run)
            with Trackers(settings.run.trackers, TrackedRun(folder, run_id, job.saved_config)) as trackers:
                outcome = Supervisor(job, placement, _TRAINING_LOOP, patience, on_step=trackers.on_step).run()

        # The driver exports, now that the GPUs have been given back.
        last = checkpoints.newest(folder)
        assert last
        return _conclude(job, last, outcome.stopped_by)


def _check_settings(settings: Config, folder: Location) -> None:
    refuse_job_folder(folder, "run.dir")
    check_run_folder(folder)
    check_trackers(settings.run.trackers)
    check_callbacks(settings.train.callbacks)


def _check_exports(settings: Config, folder: Location, has_checkpoint: bool) -> None:
    """Raise if what the run writes at its end would overwrite one of its inputs, or a model of the user's."""
    exports = ["model"]
    if settings.model.lora and settings.model.lora.merge:
        exports.append("adapter")
    if settings.run.keep_best:
        exports.append("best")
    inputs = {
        "model.name": settings.model.name,
        "model.tokenizer": settings.model.tokenizer,
        "data.chat_template": settings.data.chat_template,
        "train.teacher": settings.train.objective_options.get("teacher"),
    }
    refuse_overwriting(folder, exports=exports, inputs=inputs, has_checkpoint=has_checkpoint)


def _announce_job(job: Job, asked: Config) -> None:
    """Describe the data, the schedule and the batch size, and warn of what looks like a mistake."""
    train_settings = job.config.train
    announce(job.spec, job.evaluation)
    if job.config.train.objective == "sft":
        check_ratings(job.spec)
    if _names_init_from(job.config) and not _names_init_from(asked):
        notice(f"model.name is a LoRA adapter, so that adapter trains. Its base, {job.model.source.name}, is frozen.")
    if asked.data.seq_len == "auto":
        notice(f"Sequence length: data.seq_len=auto is {job.config.data.seq_len}.")
    if asked.train.lr_is_auto:
        notice(f"Learning rate: train.lr=auto is {train_settings.lr:g}.")
    notice(f"Schedule: {job.schedule}")
    examples, tokens = describe_batch(train_settings, job.spec)
    notice(f"Batch size: about {examples:,.0f} examples and {tokens:,.0f} tokens a step.")
    forecast = forecast_run(train_settings, job.spec, job.start)
    for warning in run_warnings(job.spec, forecast) + batch_warnings(train_settings, job.schedule.steps, examples):
        warn(warning)


def _names_init_from(config: Config) -> bool:
    return bool(config.model.lora and config.model.lora.init_from)


@dataclass(frozen=True)
class _Export:
    """A model folder that a run writes at its end."""

    checkpoint: Checkpoint
    folder: Location
    as_adapter: bool

    def is_written(self) -> bool:
        return is_exported(self.folder, self.checkpoint.record, self.as_adapter)

    def is_possible(self) -> bool:
        """Tell whether the folder is there already, or else its checkpoint is intact."""
        return self.is_written() or not self.checkpoint.fault(_ALL_FILES)


def _plan_export(job: Job, checkpoint: Checkpoint, name: str) -> _Export:
    """Describe the export of a checkpoint in the run's own form: an adapter if it has LoRA and does not merge."""
    lora = job.config.model.lora
    return _Export(checkpoint, job.folder / name, as_adapter=bool(lora and not lora.merge))


def _can_export(job: Job, last: Checkpoint) -> bool:
    return _plan_export(job, last, "model").is_possible()


def _plan_best_export(job: Job, last: Checkpoint) -> _Export | None:
    """Describe the export of the step with the best evaluation loss. Returns None if that checkpoint is not intact."""
    best_step = last.record.history.best_step
    for checkpoint in checkpoints.whole(job.folder):
        if checkpoint.step == best_step:
            export = _plan_export(job, checkpoint, "best")
            if export.is_possible():
                return export
    return None


def _write_exports(job: Job, last: Checkpoint) -> bool:
    """Write those of model/, adapter/ and best/ that the run is to have and lacks. Returns whether it has best/."""
    exports = []
    lora = job.config.model.lora
    if lora and lora.merge:
        exports.append(_Export(last, job.folder / "adapter", as_adapter=True))
    exports.append(_plan_export(job, last, "model"))
    best = _plan_best_export(job, last) if job.config.run.keep_best else None
    if best:
        exports.append(best)

    for export in exports:
        if not export.is_written():
            job.confirm_lease()
            notice(f"Writing {export.folder}...")
            store = TensorStore(export.checkpoint.folder)
            write_model(
                store, export.checkpoint.record, export.folder, adapter=export.as_adapter, source=job.model.source
            )
            if advice := serving_advice(export.folder, export.checkpoint.record):
                notice(advice)
    return best is not None


def _conclude(job: Job, last: Checkpoint, stopped_by: int | None) -> Result:
    """Export the model, unless a signal has stopped the run short of its limit, and sum the run up."""
    limit = job.has_finished(last)
    if limit:
        ending = f"Reached {limit}"
    elif stopped_by:
        ending = "Stopped"
    else:
        ending = "Stopped by a callback"
    has_model = bool(limit) or not stopped_by
    has_best = _write_exports(job, last) if has_model else False

    _show_totals(job, last, ending)
    if has_best:
        notice(f"The model of that step is in {job.folder / 'best'}")
    elif has_model and job.config.run.keep_best:
        warn("No intact checkpoint has the best evaluation loss, so best/ is not written.")
    best_stamp = read_stamp(job.folder / "best")
    if best_stamp and best_stamp["step"] != last.record.history.best_step:
        warn(f"{job.folder / 'best'} still holds step {best_stamp['step']:,}, which is no longer the best.")
    if has_model:
        notice(f"The model is in {job.folder / 'model'}")
    if not limit:
        notice(f"Saved in {last.folder}. The same command resumes.")
    return Result(
        run_dir=str(job.folder),
        model_dir=str(job.folder / "model") if has_model else None,
        steps=last.cursor.step,
        tokens=last.cursor.tokens,
        stopped_by=stopped_by,
        _folder=job.folder,
    )


def _show_totals(job: Job, last: Checkpoint, ending: str) -> None:
    cursor = last.cursor
    fill = (cursor.tokens - cursor.free_tokens) / (cursor.packs * job.config.data.seq_len)
    notice(
        f"{ending} after {cursor.step:,} steps: {cursor.documents:,} documents, "
        f"{cursor.tokens:,} tokens, {cursor.target_tokens:,} targets, packs {fill:.2%} full."
    )
    notice(describe_account(job.spec, cursor.counts))
    history = last.record.history
    if history.skipped:
        reason = "were spikes or not finite" if job.config.train.skip_spikes else "were not finite"
        notice(f"  {history.skipped:,} steps {reason}, and were skipped.")
    if history.best_step:
        notice(f"  The best evaluation loss was {history.best_loss:.4f}, at step {history.best_step:,}.")
