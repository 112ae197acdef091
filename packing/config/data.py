"""The `data` section, and its sources."""

import datetime
import glob
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, field_validator

from packing.config.values import (
    AbsolutePath,
    Amount,
    AutoOrBool,
    BelowOne,
    Count,
    Mapped,
    Names,
    PoolSize,
    Positive,
    Section,
    Text,
    Whole,
    as_entries,
    split_at_commas,
    value_or_schedule,
    value_or_word,
)
from packing.core.columns import RESERVED_COLUMN_NAMES
from packing.core.row_templates import fields_of
from packing.core.stages import stages_of, value_at
from packing.core.user_code import load_row_function

Packer = Literal["fair", "best_fit", "in_order", "wrap", "none"]
Overlong = Literal["auto", "split", "truncate", "drop", "error"]

USUAL_SEQ_LEN = 2048  # what `seq_len: auto` is, unless the data needs more or the model takes less

_SLICED_SPLIT = re.compile(r"(?P<name>[^\[\]]*)\[\s*(?P<start>(?:-?\d+%?)?)\s*:\s*(?P<stop>(?:-?\d+%?)?)\s*\]")


def _row_function(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if callable(value):
        return load_row_function(value)  # with its code, so that the config can be sent to any process
    if isinstance(value, dict) and value:
        for column, choices in value.items():
            _check_templates(column, choices if isinstance(choices, list) else [choices])
        return value
    raise ValueError("should be module:function, or a template for each column")


def _check_templates(column: str, templates: list[Any]) -> None:
    if not templates or not all(isinstance(template, str) for template in templates):
        raise ValueError(f'{column} should be a text in quotes, such as "Question: {{question}}", or a list of them')
    for template in templates:
        try:
            fields_of(template)
        except ValueError as error:
            raise ValueError(f"{column} is no template ({error}). Write a brace itself twice") from None


def _free_column(name: str) -> str:
    if name in RESERVED_COLUMN_NAMES:
        raise ValueError("is the name of one of a pack's own columns")
    return name


def _split_with_slice(split: str) -> str:
    if set(split) & set("[]") and not _SLICED_SPLIT.fullmatch(split):
        raise ValueError("should be a name, with at most one slice, such as train[:1000] or train[10%:20%]")
    return split


def split_paths(text: str) -> list[str]:
    """Read "a.jsonl,b.jsonl" as two paths, unless the comma may be part of one."""
    paths = split_at_commas(text)
    all_are_paths = all("://" in path or glob.glob(os.path.expanduser(path)) for path in paths)
    return paths if all_are_paths and len(paths) > 1 and not os.path.exists(text) else [text]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("should be an encoding that Python knows, such as cp1251") from None
    return name


class SourceConfig(Section):
    path: Text
    """A file, a folder, a glob, or a URI such as `s3://bucket/corpus` or `hf://datasets/OWNER/NAME`. In Python, it may
    also be the rows themselves: a list of dicts, a DataFrame, an Arrow table, or a dataset of `datasets` or Ray Data.
    """

    name: Text | None = None
    """The source's name in metrics and reports. By default it is made from the path."""

    weight: Annotated[Any, value_or_schedule(Amount | None, Amount)] = None
    """The source's fraction of the tokens in a [mixture](stream.md#mix-datasets-by-weight), which may be 0. Give a
    weight to every source or to none. With no weights, an epoch has every row once.

    A [schedule](stream.md#change-the-mixture-or-the-batch-size-during-a-run) changes the weight during the run:
    `[[0, 0.3], [2e9, 0.6]]` is 0.3 at first, and 0.6 after two billion tokens.
    """

    max_epochs: Positive | None = None
    """The most passes over this source in the whole run, such as `4` or `0.5`."""

    max_rows: Count | None = None
    """Use only a [seeded random sample](formats.md#train-on-a-subset-of-the-rows) of this many rows."""

    format: Text = "auto"
    """The [row format](formats.md#supported-formats), such as `messages` or `alpaca`. `auto` detects it from the
    columns. The name is checked when the source is opened.
    """

    columns: Annotated[dict[str, str], Mapped] = {}
    """Which of your columns plays which part in the row format. `{text: body}` reads the text from the column
    `body`.
    """

    ignore_columns: Names = ()
    """Columns to leave out, such as a `weight` column that is not meant as a
    [loss weight](formats.md#loss-masks-and-sample-weights).
    """

    transform: Annotated[Any, PlainValidator(_row_function, json_schema_input_type=str | dict | None)] = None
    """A [row function](formats.md#filter-or-transform-rows) that changes or filters each row, as `module:function`. In
    Python, it may be the function itself.

    It may also be a template for each column of the new row: `{prompt: "Q: {question} A:", completion: " {answer}"}`.
    See [Write prompts from columns](formats.md#write-prompts-from-columns).
    """

    as_chat: AutoOrBool = "auto"
    """How a prompt and an answer that are plain strings are read. `true` makes them a user's message and the
    assistant's answer, in the chat template. `false` joins them as they are. `auto`
    [chooses by the first rows](formats.md#prompts-and-completions).
    """

    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this source. `""` gives its rows none."""

    group_by: Text = "auto"
    """Which rows [stay together](sharing.md#keep-rows-with-the-same-prompt-together) through shuffling, packing and the
    hold-out, so that their common prompt is computed once. `auto` groups rows with the same prompt, if that saves at
    least a fifth of the work. `none` groups no rows. Any other value is a column, and rows with the same value in that
    column form a group. For [rollouts](grpo.md#groups), `auto` takes their `group` column if they have one.
    """

    image_root: AbsolutePath | None = None
    """A folder that the paths of [images](images.md#put-images-in-your-dataset) may lead into, in addition to the
    source's own folder.
    """

    split: Annotated[Text, AfterValidator(_split_with_slice)] | None = None
    """The split to read, such as `train`. It is needed if the source has [several splits](formats.md#choose-a-split),
    and `all` reads them all. It may end in a [slice](formats.md#train-on-a-subset-of-the-rows), as in `train[:1000]`.
    """

    subset: Text | None = None
    """A subset that the dataset's card lists, or else a subfolder. Without this key, the dataset's default subset is
    read.
    """

    revision: Text | None = None
    """A hub dataset's branch, tag or commit. By default it is `main`."""

    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    """The [encoding](formats.md#text-that-is-not-utf-8) of text files that are not in Unicode, such as `cp1252`."""

    text_unit: Literal["auto", "line", "paragraph", "file"] = "auto"
    """What one row of a plain text file is. `auto` is `file` for Markdown, and `line` for other files."""

    quoted: bool | None = None
    """Whether `"` encloses cells in a CSV or TSV file. By default this is detected."""

    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64"] | None = None
    """The type of the ids in a [token file](formats.md#pre-tokenized-files-megatron-and-numpy) that has no header."""

    eos_token_id: Whole | None = None
    """The id that ends each document in a flat token file. By default it is the tokenizer's EOS."""

    @property
    def group_column(self) -> str | None:
        """The column that `group_by` names, if it names one."""
        return None if self.group_by in ("auto", "none") else self.group_by

    @property
    def split_name(self) -> str | None:
        """The split without its slice."""
        if sliced := _SLICED_SPLIT.fullmatch(self.split or ""):
            return sliced["name"] or None
        return self.split

    @property
    def slice(self) -> tuple[str, str] | None:
        """The two ends of the split's slice. Each is empty, a row number or a percentage."""
        sliced = _SLICED_SPLIT.fullmatch(self.split or "")
        return (sliced["start"], sliced["stop"]) if sliced else None


class DataConfig(Section):
    sources: list[SourceConfig] = Field(min_length=1)
    """The data to train on. Each entry is a path, or a mapping with the `data.sources` keys below."""

    eval: list[SourceConfig] = []
    """The data to [evaluate](training.md#evaluation) on. Its entries have the same keys as those of `data.sources`, but
    their `weight` is not used.
    """

    holdout: BelowOne = 0.0
    """The fraction of each source's rows that is set aside as a validation set. These rows are evaluated on, and never
    trained on.
    """

    seq_len: Annotated[Any, value_or_word(Annotated[Count, Field(ge=2)], "a number from 2", "auto")] = "auto"
    """The sequence length: the most tokens in a document, and in a pack. A
    [shared prompt](sharing.md#packs-hold-more-when-prompts-are-shared) counts once in a pack.
    [`auto`](stream.md#set-the-sequence-length) is 2,048, or more if long chats, pairs or groups need more.
    """

    packing: Literal["auto", Packer] = "auto"
    """The [algorithm](stream.md#choose-a-packing-strategy) that puts documents into packs. `auto` is `fair`. `none`
    gives each document a pack of its own.
    """

    overlong: Overlong = "auto"
    """What happens to a [document that is longer](stream.md#truncate-split-or-drop-long-documents) than `data.seq_len`.
    `auto` splits plain text and truncates chats, and refuses to start a run that would lose over a tenth of a source's
    targets.
    """

    whole_groups: bool = False
    """Never divide a [group](sharing.md#keep-every-group-in-one-step) of rows. A group that is too long for a pack gets
    an overfull pack of its own, and so lies in one step. An objective with `needs_whole_groups` turns this on.
    """

    bad_rows: Literal["error", "skip"] = "error"
    """What happens at a [bad row](formats.md#bad-rows). `error` stops the run, and names the file and the row. `skip`
    counts the row and goes on.
    """

    chat_template: Text | None = None
    """The chat template: a [name](formats.md#set-a-chat-template-or-add-tokens) such as `chatml`, a jinja file, or a
    hub id or folder to take the template from. By default it is the tokenizer's.
    """

    chat_template_kwargs: Annotated[dict[str, Any], Mapped] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""

    system_prompt: str | None = None
    """The system message of every chat that has none of its own. With it, a prompt and a completion that are strings
    become a chat. The export's chat template has it as its default too, so the model is served as it was trained.
    """

    processor_kwargs: Annotated[dict[str, Any], Mapped] = {}
    """Options for the model's [image processor](images.md#use-fewer-tokens-for-each-image), such as `max_pixels`."""

    date: datetime.date = datetime.date(2024, 7, 26)
    """The date that a chat template sees as today. It is fixed, so that a run gets the same tokens on any day."""

    targets: Literal["assistant", "last_turn", "all"] = "assistant"
    """Which tokens of a chat have a loss: all of the assistant's turns, only its last turn, or every token."""

    reasoning: Literal["auto", "each_turn", "last_turn", "drop"] = "auto"
    """What happens to the [reasoning](formats.md#reasoning) in a chat. `each_turn` trains on that of every answer,
    `last_turn` keeps only that of the last answer, and `drop` removes it. `auto` is `each_turn` where the template
    would strip the reasoning from earlier turns.
    """

    keep_columns: Annotated[tuple[Annotated[Text, AfterValidator(_free_column)], ...], BeforeValidator(as_entries)] = ()
    """Columns of numbers to pass on to [your own objective](objectives.md#your-own-objective)."""

    cache_dir: AbsolutePath | None = None
    """A folder or URI for the [token cache](formats.md#cache-the-tokenized-data), so that later epochs and runs need
    not tokenize again. Files that were converted to parquet are kept there too.
    """

    block_bytes: Annotated[Count, Field(le=1 << 30)] = 4 << 20
    """How many bytes of text are packed at once. Larger blocks fill the packs a little better, and take more memory."""

    shuffle: bool = True
    """With `false`, sources, files and rows are read in order."""

    shuffle_groups: Annotated[Count, Field(le=1024)] = 64
    """How many row groups are [read side by side](stream.md#shuffling) and mixed in the shuffle buffer."""

    seed: Whole = 0
    """The random seed for shuffling, dropout and new weights."""

    actors: PoolSize = "auto"
    """How many processes tokenize the data: a number, or `[min, max]` to scale with the need. `auto` scales from 1 up
    to the machine's cores, or up to 32 on a cluster.
    """

    @field_validator("sources", "eval", mode="before")
    @classmethod
    def _paths_are_sources(cls, given: Any) -> Any:
        entries = as_entries(given, split_paths)
        return [entry if isinstance(entry, dict | SourceConfig) else {"path": entry} for entry in entries]

    @field_validator("sources")
    @classmethod
    def _all_weights_or_none(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        unweighted = [source.path for source in sources if source.weight is None]
        if len(unweighted) == len(sources):
            return sources
        if unweighted:
            raise ValueError(f"give every source a weight, or none: {unweighted[0]} has no weight")
        for start in sorted({start for source in sources for start, _ in stages_of(source.weight)}):
            if not any(value_at(source.weight, start) for source in sources):
                raise ValueError(f"every source has the weight 0 from {start:,} tokens on")
        return sources

    def system_prompt_of(self, source: SourceConfig) -> str:
        """Return the system prompt for those of a source's chats that have none, or "" if they get none."""
        if source.system_prompt is not None:
            return source.system_prompt
        return self.system_prompt or ""

    @property
    def packer(self) -> Packer:
        """`packing`, with `auto` resolved."""
        return "fair" if self.packing == "auto" else self.packing

    @property
    def weighted(self) -> bool:
        """Whether there are several sources, which are mixed by weight."""
        return len(self.sources) > 1 and self.sources[0].weight is not None
