"""Sharing an export on the Hugging Face hub, with a model card."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import HfApi

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError, brief
from packing.storage.location import Location

_WEIGHTS = ["model*.safetensors*", "adapter_model.safetensors", "adapter_config.json", "config.json"]


@dataclass(frozen=True)
class Repository:
    api: HfApi
    name: str

    @classmethod
    def open(cls, name: str, public: bool) -> "Repository":
        """It is made if it does not exist. One that does keeps its visibility."""
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise PackingError(f"--push should be OWNER/NAME, not '{name}'.")
        api = HfApi(os.environ.get("HF_ENDPOINT"))
        with _naming(name):
            api.create_repo(name, private=not public, exist_ok=True)
            private = api.model_info(name).private
        if private == public:
            fix = "Change that on the hub, or leave out --public" if public else "Give --public, or another name"
            raise PackingError(f"--push: {name} exists, and is {'private' if private else 'public'}. {fix}.")
        return cls(api, name)

    def upload(self, folder: Location, message: str) -> str:
        """An earlier export's weights would be loaded in place of these, so the commit removes them."""
        with _naming(self.name):
            self.api.upload_folder(
                repo_id=self.name, folder_path=folder.path, commit_message=message, delete_patterns=_WEIGHTS
            )
        return f"{self.api.endpoint}/{self.name}"


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises many kinds
        raise PackingError(
            f"Cannot push to {name}: {brief(error)} It takes a token that may write: `hf auth login`."
        ) from None


def model_card(checkpoint: Checkpoint, name: str, adapter: bool) -> str:
    record, cursor = checkpoint.record, checkpoint.cursor
    config, best = _without_folders(record["config"]), record["history"]["best_loss"]
    base, scratch = config["model"]["name"], config["model"]["from_scratch"]
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {} if scratch or os.path.isabs(record["config"]["model"]["name"]) else {"base_model": base}
    rows = [
        [
            source["name"],
            *(
                f"{each:,}"
                for each in (
                    own.rows,
                    own.tokens,
                    own.target_tokens,
                    own.truncated_rows,
                    own.dropped_rows + own.skipped_rows,
                )
            ),
        ]
        for source, own in zip(record["stream"]["sources"], cursor.counts, strict=True)
    ]
    kind = "A LoRA adapter for" if adapter else "The architecture of" if scratch else "A fine-tune of"
    tree = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", tree))])
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header | {'tags': ['packing']})}---\n\n# {_text(name)}\n",
            f"{kind} {_text(base)}, "
            f"trained for {cursor.step:,} steps on {cursor.documents:,} documents: {cursor.tokens:,} tokens, of which "
            f"{cursor.target_tokens:,} had a loss."
            + ("" if best is None else f" The best evaluation loss was {best:.4f}."),
            "\n## Data\n\nAs read, repeats included. The last block may not have been trained on to its end.\n",
            "| Source | Rows | Tokens | Targets | Rows cut short | Rows left out |\n|---|---|---|---|---|---|",
            *(f"| {' | '.join([_text(row[0]), *row[1:]])} |" for row in rows),
            f"\n## Config\n\nPaths are cut to their last part.\n\n{fence}yaml\n{tree}{fence}\n",
        ]
    )


def _text(given: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", " ".join(given.split()))


def _without_folders(node: Any, key: str = "") -> Any:
    """A path says who trained it and where, and a bucket's name is nobody's business."""
    if isinstance(node, dict):
        return {name: _without_folders(each, name) for name, each in node.items()}
    if isinstance(node, list):
        return [_without_folders(each, key) for each in node]
    named = key in ("name", "tokenizer", "path", "chat_template", "cache_dir", "dir", "branch_from", "init_from")
    private = named and isinstance(node, str) and re.match(r"[/~.]|(?!hf:)\w+://", node)
    return Location.of(node).name if private else node
