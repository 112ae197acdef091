"""What has changed in the config since a checkpoint. Each changed key is either refused or announced.

The keys that decide the stream are checked elsewhere, by stream/fingerprint.py.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.limits import has_finished
from packing.checkpoint.record import History, Record
from packing.config.model import ALL_LINEAR, LoraConfig
from packing.config.schema import Config
from packing.config.train import SPLIT_KEYS
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.model.weights.adapter_settings import FIXED_BY_SAVED_ADAPTER
from packing.storage.location import Location
from packing.tokenization.model_source import ModelSource
from packing.tokenization.pretrained import Pretrained, load_pretrained

# These decide the shape of an adapter, so even a branch cannot change them.
_ADAPTER_KEYS = {
    "model.lora",
    "model.lora.rank",
    "model.lora.alpha",
    "model.lora.targets",
    "model.lora.rslora",
    "model.lora.dora",
    "model.lora.modules_to_save",
    "model.quantize",
}
# These decide which weights train. Under LoRA a checkpoint holds only those, so there they cannot change.
_FREEZING_KEYS = {"model.freeze", "model.vision_tower", "model.projector"}
# A resumed run cannot change these, nor any key below model.overrides. A branch can.
_BEGINNING_KEYS = {
    "model.from_scratch",
    "model.init_untrained_tokens",
    "model.overrides",
    "model.lora.init_from",
    "train.optimizer",
}
# These and the objective's options act only on the steps to come, so a finished run refuses a change of one.
_TRAINING_KEYS = _FREEZING_KEYS | {
    "model.dtype",
    "model.lora.dropout",
    "train.lr",
    "train.schedule",
    "train.warmup",
    "train.rewarmup",
    "train.decay",
    "train.min_lr_ratio",
    "train.betas",
    "train.eps",
    "train.weight_decay",
    "train.max_grad_norm",
    "train.float8",
    "train.skip_spikes",
    "train.objective",
}
_LIMIT_KEYS = {"train.epochs", "train.max_steps", "train.max_tokens"}

_COMMIT = re.compile("[0-9a-f]{40}")
_MAX_SHOWN_CHARACTERS = 300


def load_base(config: Config, checkpoint: Checkpoint | None) -> Pretrained:
    """Load the base model's config and tokenizer, as the checkpoint's run loaded them.

    A hub model stays at the commit that the run began with, unless the config now asks for another.
    """
    if checkpoint is None:
        return load_pretrained(config)
    asked_then = checkpoint.record.model_settings
    loaded_then = checkpoint.record.model.source
    asks_for_the_same = asked_then.name == config.model.name and asked_then.revision == config.model.revision
    pretrained = load_pretrained(config, loaded_then.revision if asks_for_the_same else None)
    return replace(pretrained, source=replace(pretrained.source, named_class=loaded_then.named_class))


def refuse_another_model(config: Config, source: ModelSource, checkpoint: Checkpoint, branch: bool) -> None:
    """Refuse to resume or to branch if the checkpoint's tensors do not belong to the model that `config` describes."""
    record = checkpoint.record
    changes = _changed_keys(config, record)

    reasons = []
    # A branch takes all its weights from its parent, so it needs the same base only under LoRA.
    if (config.model.lora or not branch) and (reason := other_base(source, record)):
        reasons.append(reason)
    if source.score_head != record.model.source.score_head:
        reasons.append(
            "only one of the two trains a reward model, which has another head (a new run can start from an export)"
        )
    fixed_keys = _ADAPTER_KEYS | _FREEZING_KEYS if config.model.lora else _ADAPTER_KEYS
    reasons += _describe(changes, fixed_keys)

    if branch:
        if reasons:
            raise PackingError(f"A branch of {checkpoint.folder} needs its parent's model, but {'; '.join(reasons)}.")
        return
    reasons += _other_beginning(config, record, changes)
    if reasons:
        raise PackingError(
            f"The run in {checkpoint.run_folder} cannot resume as another run: {'; '.join(reasons)}. "
            "Set that back, or give another run.dir."
        )


def _other_beginning(config: Config, record: Record, changes: dict[str, str]) -> list[str]:
    """List the changes with which the run would not have reached this checkpoint."""
    before = record.settings
    keys = _BEGINNING_KEYS | {key for key in changes if key.startswith("model.overrides.")}
    earlier_adapter = before.model.lora.init_from if before.model.lora else None
    if earlier_adapter and not os.path.exists(earlier_adapter):
        keys.remove("model.lora.init_from")  # the adapter has moved, and the run no longer needs it

    # A branch that has begun no longer needs its parent, so both keys may be left out.
    if config.run.branch_from:
        keys.add("run.skip_steps")
        if not _is_same_parent(before.run.branch_from, config.run.branch_from):
            keys.add("run.branch_from")

    reasons = _describe(changes, keys)
    if _skips_other_rows(config, before, record):
        reasons.append("under data.bad_rows=skip, a source's ignore_columns decides which rows are skipped")
    return reasons


def _is_same_parent(was: str | None, now: str) -> bool:
    """Whether both paths name one checkpoint. If the earlier path is gone, the parent is taken to have moved."""
    if not was:
        return False
    return Location.of(was).key == Location.of(now).key or not Location.of(was).exists()


def _skips_other_rows(config: Config, before: Config, record: Record) -> bool:
    ignored_columns_are_known = all(source.ignored_modifiers is not None for source in record.stream.sources)
    if before.data.bad_rows != "skip" or not ignored_columns_are_known:
        return False
    ignored_before = [set(source.ignore_columns) for source in before.data.sources]
    ignored_now = [set(source.ignore_columns) for source in config.data.sources]
    return ignored_before != ignored_now


def other_base(source: ModelSource, record: Record) -> str | None:
    """Say why `source` is not the model that the run began with, or return None. A model's folder may have moved."""
    was = record.model.source
    digest_before = record.model.digest or was.digest()
    digest_now = source.digest()
    other_name = f"model.name was {was.name} and is now {source.name}"

    if digest_before and digest_now:  # both are folders
        if digest_before == digest_now:
            return None
        if was.name == source.name:
            return f"the files of model.name, {was.name}, have changed"
        return other_name

    if was.name == source.name:  # a hub model
        knows_commit = _COMMIT.fullmatch(was.revision or "")
        if not knows_commit or was.revision == source.revision:
            return None
        asked_revision = record.model_settings.revision or "main"
        return f"model.revision was {asked_revision}, at {was.revision}, and is now at {source.revision}"

    # With no digest in the record and the folder gone, there is nothing to compare with.
    folder_is_gone = was.name.startswith("/")
    is_snapshot_of_commit = source.name.endswith(f"/{was.revision}")  # the hub client's folder for that commit
    if digest_now and (folder_is_gone or is_snapshot_of_commit):
        return None
    return other_name


def announce_changes(
    config: Config, checkpoint: Checkpoint, branch: bool = False, history: History | None = None
) -> None:
    """Tell the user which keys have changed. Refuse those that can have no effect because the run has finished.

    `history` is as in `has_finished`.
    """
    changes = _changed_keys(config, checkpoint.record)
    if not branch and (limit := has_finished(config.train, checkpoint, history)):
        idle_keys = _TRAINING_KEYS | {f"train.{option}" for option in config.train.objective_options}
        # Lowering a limit is a way to end an unfinished run at its checkpoint, so there it does have an effect.
        if has_finished(checkpoint.record.settings.train, checkpoint):
            idle_keys |= _LIMIT_KEYS
        if reasons := _describe(changes, idle_keys):
            raise PackingError(
                f"The run in {checkpoint.run_folder} has already reached {limit}, so this would have no "
                f"effect: {'; '.join(reasons)}. Give another run.dir to train anew, or raise the limit to go on."
            )
    if changes:
        notice(f"Changed since step {checkpoint.step:,}: {'; '.join(changes.values())}.")


def _describe(changes: dict[str, str], keys: set[str]) -> list[str]:
    return [description for key, description in changes.items() if key in keys]


def _changed_keys(config: Config, record: Record) -> dict[str, str]:
    """Map each dotted key that differs from the record's config to a description of the change."""
    # Parsing the record's config fills in the defaults, so a key that it does not spell out is not a change.
    settings = record.settings
    before = _comparable_tree(settings, record)
    now = _comparable_tree(config, record)
    # An option that only one side has comes or goes with its objective, and is no change of its own.
    one_sided_options = settings.train.objective_options.keys() ^ config.train.objective_options.keys()
    ignored_keys = {"run.dir", *(f"train.{option}" for option in one_sided_options)}
    # Left to its default, each of these keeps the value that the run has.
    if config.data.seq_len == "auto":
        ignored_keys.add("data.seq_len")
    if config.train.lr_is_auto:
        ignored_keys.add("train.lr")
    if "checkpoint_every_s" not in config.run.model_fields_set:
        ignored_keys.add("run.checkpoint_every_s")
    return {
        key: f"{key} was {_show(old_value)} and is now {_show(new_value)}"
        for key, old_value, new_value in _differing_values("", before, now)
        if key not in ignored_keys
    }


def _comparable_tree(config: Config, record: Record) -> dict[str, Any]:
    """Return the config as JSON values, with one spelling for each setting that has several."""
    data = record.stream.conventions.resolve_packing(config.data)
    tree = config.model_copy(update={"data": data}).saved()
    for source in tree["data"]["sources"] + tree["data"]["eval"]:
        if source["text_unit"] == "auto" and record.stream.conventions.markdown_unit == "line":
            source["text_unit"] = "line"
        del source["group_by"]  # a record has what `auto` came to, and the stream's fingerprint compares that
        # A table from memory is named by its content, in a folder that may be new in each process.
        source["path"] = re.sub(r".*/(?=tables/[0-9a-f]{32}/(table\.parquet|rows\.jsonl)$)", "", source["path"])
        if source["as_chat"] == "auto" and not record.stream.conventions.strict_rows:
            source["as_chat"] = False
    if config.model.lora:
        tree["model"]["lora"] |= _comparable_lora(config.model.lora, record.model.adapter or {})
    tree["train"] |= {key: getattr(config.train, key) for key in SPLIT_KEYS}
    return tree


def _comparable_lora(lora: LoraConfig, stored: dict[str, Any]) -> dict[str, Any]:
    """Spell out the keys of `model.lora` that are left to their defaults. `stored` is the run's adapter."""
    values = {key: getattr(lora, key) for key in FIXED_BY_SAVED_ADAPTER}
    if stored.get("placement"):  # it began as a saved adapter, which has decided those keys
        defaults = LoraConfig()
        values |= {key: stored.get(key, value) for key, value in values.items() if value == getattr(defaults, key)}
    values["alpha"] = float(values["alpha"] or 2 * values["rank"])
    values["modules_to_save"] = list(values["modules_to_save"])
    values["targets"] = sorted(lora.targets or stored.get("equal_targets", ())) or ALL_LINEAR
    return values


def _differing_values(key: str, was: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values wherever two JSON trees differ. An absent key counts as null."""
    are_lists_of_one_length = isinstance(was, list) and isinstance(now, list) and len(was) == len(now)
    if are_lists_of_one_length and any(isinstance(item, dict) for item in now):  # sources are compared one by one
        was = dict(enumerate(was))
        now = dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            child_key = f"{key}.{name}" if key else name
            yield from _differing_values(child_key, was.get(name), now.get(name))
    elif was != now:
        yield key, was, now


def _show(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):  # a source is shown as its path
        value = [item.get("path", item) if isinstance(item, dict) else item for item in value]
    return json.dumps(value)[:_MAX_SHOWN_CHARACTERS]
