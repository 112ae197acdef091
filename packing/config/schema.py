"""The whole config tree, and the rules that span its sections."""

import json
import os
from typing import Any, Self

from pydantic import model_validator

from packing.config.data import DataConfig
from packing.config.model import ALL_LINEAR, ModelConfig
from packing.config.train import SPLIT_KEYS, RunConfig, TrainConfig
from packing.config.values import Section, absolute_path
from packing.core.errors import PackingError
from packing.core.stages import stages_of
from packing.core.uris import without_secrets
from packing.core.user_code import load_user_function


class Config(Section):
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _evaluation_fits(self) -> Self:
        train = self.train
        need_evaluation = {
            "train.eval_every": train.eval_every,
            "train.eval_on_start": train.eval_on_start,
            "train.eval_samples": train.eval_samples,
            "train.early_stopping": train.early_stopping,
            "run.keep_best": self.run.keep_best,
        }
        for key, value in need_evaluation.items():
            if value and not (self.data.eval or self.data.holdout):
                raise ValueError(f"{key} needs data.eval or data.holdout")
        if train.early_stopping and not train.eval_every:
            raise ValueError("train.early_stopping needs train.eval_every")
        for source in self.data.eval:
            if source.max_epochs:
                raise ValueError(f"max_epochs is for data.sources, and {source.path} is in data.eval")
        return self

    @model_validator(mode="after")
    def _reward_model_fits(self) -> Self:
        for key in ("eval_samples", "token_accuracy"):
            if self.train.objective == "reward" and getattr(self.train, key):
                raise ValueError(f"train.{key} needs a model that predicts tokens, and a reward model predicts none")
        return self

    @model_validator(mode="after")
    def _layout_fits(self) -> Self:
        train = self.train
        if train.shard_group and train.sharding == "ddp":
            raise ValueError("train.shard_group needs train.sharding=fsdp")
        if train.expert_parallel > 1 and train.sharding == "ddp":
            raise ValueError("train.expert_parallel needs train.sharding=fsdp")
        if train.expert_parallel > 1 and train.optimizer != "adamw":
            raise ValueError(f"train.optimizer={train.optimizer} cannot be combined with train.expert_parallel")
        if train.shard_group and train.shard_group % train.expert_parallel:
            raise ValueError("train.expert_parallel should divide train.shard_group")
        if train.offload is True and train.activation_checkpointing not in ("auto", True):
            raise ValueError("train.offload=true needs train.activation_checkpointing to be true or auto")
        if train.float8 and self.model.quantize:
            raise ValueError("train.float8 cannot be combined with model.quantize")
        return self

    @model_validator(mode="after")
    def _schedule_fits(self) -> Self:
        if self.train.rewarmup and not self.run.branch_from:
            raise ValueError("train.rewarmup needs run.branch_from")
        return self

    @model_validator(mode="after")
    def _seq_len_fits(self) -> Self:
        if self.data.seq_len != "auto" and (conflict := self._conflict_with_seq_len()):
            raise ValueError(conflict)
        return self

    def check_against_seq_len(self) -> None:
        """Raise if another key does not fit the length that has taken the place of `data.seq_len: auto`."""
        if conflict := self._conflict_with_seq_len():
            raise PackingError(f"{conflict}. For this data, data.seq_len=auto is {self.data.seq_len}.")

    def _conflict_with_seq_len(self) -> str | None:
        train = self.train
        if isinstance(train.forward_tokens, int) and train.forward_tokens < self.data.seq_len:
            return "train.forward_tokens is below data.seq_len, and a pack is never split between passes"
        (_, first_packs), *later_stages = stages_of(train.packs_per_step)
        if later_stages and train.unpacked_steps * first_packs * self.data.seq_len > later_stages[0][0]:
            return "train.packs_per_step may change before train.unpacked_steps have ended"
        return None

    @model_validator(mode="after")
    def _targets_fit(self) -> Self:
        if self.data.targets == "all" and self.data.reasoning == "each_turn":
            raise ValueError(
                "data.targets=all cannot be combined with data.reasoning=each_turn: it would train on a prompt twice"
            )
        return self

    def with_code_loaded(self) -> Self:
        """Load the objective's and the callbacks' code, so that workers which cannot import it can still run it."""
        train = self.train
        loaded: dict[str, Any] = {
            "callbacks": tuple(load_user_function(entry, "callback") for entry in train.callbacks)
        }
        if isinstance(train.objective, str) and ":" in train.objective:
            loaded["objective"] = load_user_function(train.objective, "objective")
        return self.model_copy(update={"train": train.model_copy(update=loaded)})

    def saved(self) -> dict[str, Any]:
        """Return the tree as JSON values, with absolute paths, and with no password or signature in any URI.

        Read back from any working directory, it is a config that behaves as this one does.
        """
        tree = self.model_dump()
        tree["train"] |= {key: "auto" for key in SPLIT_KEYS if key not in self.train.model_fields_set}
        model = tree["model"]
        data = tree["data"]
        for source in data["sources"] + data["eval"]:
            source["path"] = absolute_path(source["path"])
            _remove_secrets(source, "path", "image_root")

        # Each of these is a path only if it exists. Otherwise it is a name, such as a model's on the hub.
        paths_or_names = [(model, "name"), (model, "tokenizer"), (data, "chat_template")]
        if model["lora"]:
            model["lora"]["targets"] = model["lora"]["targets"] or ALL_LINEAR
            paths_or_names.append((model["lora"], "init_from"))
        if isinstance(tree["train"].get("teacher"), str):
            paths_or_names.append((tree["train"], "teacher"))
        for section, key in paths_or_names:
            if section[key] and os.path.exists(section[key]):
                section[key] = absolute_path(section[key])
            _remove_secrets(section, key)

        _remove_secrets(data, "cache_dir")
        run = tree["run"]
        run |= {key: absolute_path(run[key]) for key in ("dir", "branch_from") if run[key]}
        _remove_secrets(run, "dir", "branch_from")
        return json.loads(json.dumps(tree, default=str))


def _remove_secrets(section: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if section[key]:
            section[key] = without_secrets(section[key])
