"""The README of a model on the hub: what it was trained from, on which data, and with which config."""

import re
from typing import Any

import yaml

from packing.checkpoint.record import Record
from packing.exporting.private_paths import hub_id_of, shorten_paths


def make_model_card(record: Record, repository: str, adapter: bool, takes_images: bool) -> str:
    """The card's Markdown. `adapter` says that the upload is an adapter, and not a whole model."""
    config = shorten_paths(record.config)
    base_name = config["model"]["name"]
    sections = [
        f"---\n{_front_matter(record, adapter, takes_images)}---",
        f"# {_escape_markdown(repository)}",
        _summary(record, base_name, adapter),
        "## Data",
        "As read, repeats included. The last block may not have been trained on to its end.",
        _data_table(record),
        "## Config",
        "Paths are cut to their last part.",
        _yaml_block(config),
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(record: Record, adapter: bool, takes_images: bool) -> str:
    task = "image-text-to-text" if takes_images else "text-generation"
    is_reward_model = record.model.source.score_head
    fields: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward_model else task,
        "tags": ["packing", "reward-model"] if is_reward_model else ["packing"],
    }
    base_id = hub_id_of(record.model.source.name)  # the hub accepts only its own ids here
    if base_id and not record.config["model"]["from_scratch"]:
        fields["base_model"] = base_id
    return yaml.safe_dump(fields)


def _summary(record: Record, base_name: str, adapter: bool) -> str:
    if adapter:
        kind = "A LoRA adapter for"
    elif record.config["model"]["from_scratch"]:
        kind = "The architecture of"
    else:
        kind = "A fine-tune of"
    cursor = record.cursor
    summary = (
        f"{kind} {_escape_markdown(base_name)}, trained for {cursor.step:,} steps on {cursor.documents:,} documents: "
        f"{cursor.tokens:,} tokens, of which {cursor.target_tokens:,} had a loss."
    )
    if record.history.best_loss is not None:
        summary += f" The best evaluation loss was {record.history.best_loss:.4f}."
    source = record.model.source
    if source.score_head:
        arguments = f", given `num_labels=1` and `pad_token_id={source.pad_token}`" if adapter else ""
        summary += f" It is a reward model, and loads with `AutoModelForSequenceClassification`{arguments}."
    return summary


def _data_table(record: Record) -> str:
    lines = ["| Source | Rows | Tokens | Targets | Rows cut short | Rows left out |", "|---|---|---|---|---|---|"]
    for source, counts in zip(record.stream.sources, record.cursor.counts, strict=True):
        rows_left_out = counts.dropped_rows + counts.skipped_rows
        numbers = (counts.rows, counts.tokens, counts.target_tokens, counts.truncated_rows, rows_left_out)
        cells = [_escape_markdown(shorten_paths(source.name)), *(f"{number:,}" for number in numbers)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _yaml_block(config: dict[str, Any]) -> str:
    """A code block whose fence is longer than any run of backticks inside it."""
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    longest_run = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}yaml\n{text}{fence}"


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", one_line)
