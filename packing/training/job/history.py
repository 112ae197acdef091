"""Which of its history a resumed run or a branch keeps. Losses are compared only if they were measured alike."""

from dataclasses import replace

from packing.checkpoint.record import History, LossRecord, Record
from packing.checkpoint.spikes import Spikes
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.user_code import UserFunction
from packing.storage.location import Location
from packing.stream.fingerprint import differences, fingerprint
from packing.stream.spec import StreamSpec

_KEYS_THAT_CHOOSE_ROWS = ("split", "subset", "revision", "max_rows", "format", "columns", "transform")


def describe_losses(config: Config, evaluation: StreamSpec | None) -> LossRecord:
    """Record what decides the run's losses, beyond its config and its training stream."""
    objective = config.train.objective
    return LossRecord(
        objective_code=objective.digest if isinstance(objective, UserFunction) else None,
        # Held-out rows alone are decided by the training stream.
        evaluation=fingerprint(evaluation) if evaluation and config.data.eval else None,
    )


def continue_history(
    record: Record, config: Config, evaluation: StreamSpec | None, *, branch: bool, same_stream: bool
) -> tuple[History, str | None]:
    """Return the history to go on with after `record`, and a notice if its best loss no longer counts."""
    history = record.history
    train_before = record.settings.train
    objective_changes = _objective_changes(record, config.train)
    if objective_changes or not same_stream or record.model_settings.freeze != config.model.freeze:
        history = replace(history, spikes=Spikes())  # the loss or the gradient norm is on another level
    if branch:
        history = replace(history, skipped_in_a_row=0)
    if history.best_loss is None and not history.stale:
        return history, None

    if branch:
        reasons = ["this is a branch, which has no checkpoint of its parent's best step"]
    else:
        reasons = _evaluation_changes(record, config, evaluation)
        if not train_before.objective == config.train.objective == "sft":  # its eval_loss has no options
            reasons += objective_changes
    if not reasons:
        return history, None
    text = f"The best evaluation loss and the patience of train.early_stopping start anew: {'; '.join(reasons)}."
    return replace(history, best_loss=None, best_step=None, stale=0), text


def _objective_changes(record: Record, train: TrainConfig) -> list[str]:
    before = record.settings.train
    if str(before.objective) != str(train.objective):
        return [f"train.objective was {before.objective} and is now {train.objective}"]
    changes = [
        f"train.{option} was {was} and is now {train.objective_options[option]}"
        for option, was in before.objective_options.items()
        if train.objective_options.get(option, was) != was
    ]
    code_before = record.losses.objective_code
    if code_before and isinstance(train.objective, UserFunction) and train.objective.digest != code_before:
        changes.append("the code of train.objective has changed")
    return changes


def _evaluation_changes(record: Record, config: Config, evaluation: StreamSpec | None) -> list[str]:
    """List why the evaluation is no longer over the same tokens, in the same precision."""
    before = record.settings
    changes = [
        f"train.{key} was {getattr(before.train, key)} and is now {getattr(config.train, key)}"
        for key in ("eval_steps", "float8")
        if getattr(before.train, key) != getattr(config.train, key)
    ]
    stored = record.losses.evaluation
    if stored and evaluation and config.data.eval:
        changes += differences(stored, evaluation, sources_key="data.eval")
    elif not _names_same_data(before, config):
        changes.append("data.eval differs")
    return changes


def _names_same_data(before: Config, config: Config) -> bool:
    """Compare data.eval by the configs alone. If an earlier path is gone, one with its last part is where it moved."""
    if len(before.data.eval) != len(config.data.eval):
        return False
    for was, now in zip(before.saved()["data"]["eval"], config.saved()["data"]["eval"], strict=True):
        if any(was[key] != now[key] for key in _KEYS_THAT_CHOOSE_ROWS):
            return False
        path_before = was["path"]
        path_now = now["path"]
        if path_before == path_now:
            continue
        if path_before.startswith("hf://") or path_before.rpartition("/")[2] != path_now.rpartition("/")[2]:
            return False
        if Location.of(path_before).exists():
            return False
    return True
