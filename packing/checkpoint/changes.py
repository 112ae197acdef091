"""What has changed in the config since a checkpoint. Each key is refused or announced.

Those that decide the stream are checked by its fingerprint, in stream/spec.py.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.tokenization.pretrained import ModelSource, Pretrained, load_pretrained
from packing.training.schedule import has_finished

_ADAPTER = r"model\.lora(\.(rank|alpha|targets|rslora|dora|modules_to_save))?|model\.quantize"
_MODEL = rf"{_ADAPTER}|model\.(from_scratch|init_untrained_tokens|overrides(\..*)?)|run\.skip_steps"
_MODEL += r"|model\.lora\.init_from|train\.optimizer"
_TRAINING = (
    r"model\.(dtype|freeze|vision_tower|projector|lora\.dropout)|train\.(lr|schedule|warmup|decay|min_lr_ratio|betas|eps|weight_decay|max_grad_norm"
    r"|objective|beta|label_smoothing|sft_weight|simpo_gamma|loss_weighting|float8|rewarmup|z_loss|skip_spikes)"
)
_LIMITS = r"train\.(epochs|max_steps|max_tokens)"


def load_base(config: Config, checkpoint: Checkpoint | None) -> Pretrained:
    """A hub model stays at the commit that the run began with, unless the config asks for another."""
    if checkpoint is None:
        return load_pretrained(config)
    was, begun = checkpoint.record["config"]["model"], ModelSource.from_json(checkpoint.record["model"]["source"])
    same = (was["name"], was["revision"]) == (config.model.name, config.model.revision)
    pretrained = load_pretrained(config, begun.revision if same else None)
    return replace(pretrained, source=replace(pretrained.source, named_class=begun.named_class))


def refuse_another_model(config: Config, source: ModelSource, checkpoint: Checkpoint, branch: bool) -> None:
    """A branch takes all its weights from its parent, and so needs the same base only under LoRA."""
    changes, lora = _changes(config, checkpoint), config.model.lora
    reasons = _matching(_ADAPTER if branch else _MODEL, changes)
    reasons += _matching(r"model\.(freeze|vision_tower|projector)", changes) if lora else []
    if "model.lora.init_from" in changes and not os.path.exists(
        checkpoint.record["config"]["model"]["lora"].get("init_from") or "/"
    ):
        reasons = [
            each for each in reasons if each != changes["model.lora.init_from"]
        ]  # it has moved, and is not needed
    if (lora or not branch) and (other := other_base(source, checkpoint.record)):
        reasons.insert(0, other)
    if branch and reasons:
        raise PackingError(f"A branch of {checkpoint.folder} needs its parent's model, but {'; '.join(reasons)}.")
    was, now = checkpoint.record["config"]["run"], config.run
    if not now.branch_from:  # a branch that has begun needs its parent no more
        reasons = [each for each in reasons if not each.startswith("run.")]
    elif not branch and not _same_parent(was["branch_from"], now.branch_from):
        reasons.append(changes["run.branch_from"])
    if not branch and _skips_other_rows(config, checkpoint):
        reasons.append("under data.bad_rows=skip, a source's ignore_columns decides which rows are skipped")
    if reasons:
        raise PackingError(
            f"The run in {checkpoint.folder.parent.parent} cannot resume as another run: {'; '.join(reasons)}. "
            "Set that back, or give another run.dir."
        )


def other_base(source: ModelSource, record: dict[str, Any]) -> str | None:
    """Why `source` is not the model that the run began with. A folder may have moved."""
    was = ModelSource.from_json(record["model"]["source"])
    before, now = record["model"].get("digest") or was.digest(), source.digest()
    if before and now:
        if before == now:
            return None
        if was.name == source.name:
            return f"the files of model.name, {was.name}, have changed"
    elif was.name == source.name:
        pinned = re.fullmatch("[0-9a-f]{40}", was.revision or "")  # version 1 recorded no commit
        asked = record["config"]["model"]["revision"]
        if not pinned or was.revision == source.revision:
            return None
        return f"model.revision was {asked or 'main'}, at {was.revision}, and is now at {source.revision}"
    elif now and (was.name.startswith("/") or source.name.endswith(f"/{was.revision}")):
        return None  # version 1 recorded no digest, and that folder is gone; or this is the hub's own snapshot
    return f"model.name was {was.name} and is now {source.name}"


def announce_changes(config: Config, checkpoint: Checkpoint, branch: bool = False) -> None:
    changes = _changes(config, checkpoint)
    if not branch and (limit := has_finished(config.train, checkpoint)):
        had_finished = has_finished(_before(checkpoint).train, checkpoint)
        if reasons := _matching(f"{_TRAINING}|{_LIMITS}" if had_finished else _TRAINING, changes):
            raise PackingError(
                f"The run in {checkpoint.folder.parent.parent} has already reached {limit}, so this would have no "
                f"effect: {'; '.join(reasons)}. Give another run.dir to train anew, or raise the limit to go on."
            )
    if changes:
        notice(f"Changed since step {checkpoint.step:,}: {'; '.join(changes.values())}.")


def _same_parent(was: str | None, now: str) -> bool:
    return bool(was) and (Location.of(was or "").key == Location.of(now).key or not Location.of(was or "").exists())


def _skips_other_rows(config: Config, checkpoint: Checkpoint) -> bool:
    before = _before(checkpoint).data
    ignored = [[set(each.ignore_columns) for each in data.sources] for data in (before, config.data)]
    return "readers" in checkpoint.record["stream"] and before.bad_rows == "skip" and ignored[0] != ignored[1]


def _before(checkpoint: Checkpoint) -> Config:
    return Config.model_validate(checkpoint.record["config"]).begun_with(checkpoint.record["stream"]["version"])


def _matching(pattern: str, changes: dict[str, str]) -> list[str]:
    return [words for key, words in changes.items() if re.fullmatch(pattern, key)]


def _changes(config: Config, checkpoint: Checkpoint) -> dict[str, str]:
    trees = [_before(checkpoint).saved(), config.begun_with(checkpoint.record["stream"]["version"]).saved()]
    for lora in filter(None, (tree["model"]["lora"] for tree in trees)):
        lora.update(alpha=float(lora["alpha"] or 2 * lora["rank"]), targets=sorted(lora["targets"]))
    return {
        key: f"{key} was {_shown(was)} and is now {_shown(now)}"
        for key, was, now in _differences("", *trees)
        if key != "run.dir"
    }


def _differences(key: str, was: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now) and any(type(e) is dict for e in now):
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            yield from _differences(f"{key}.{name}".lstrip("."), was.get(name), now.get(name))
    elif was != now:
        yield key, was, now


def _shown(value: Any) -> str:
    if isinstance(value, list):  # of sources, their paths
        value = [each.get("path", each) if isinstance(each, dict) else each for each in value]
    return value if isinstance(value, str) else json.dumps(value)[:300]
