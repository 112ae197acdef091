"""The table of row formats, and telling from a file's columns which format it has."""

import pyarrow as pa

from packing.config.data import SourceConfig
from packing.core.columns import CONTINUES, REJECTED, RESERVED_COLUMN_NAMES
from packing.core.errors import PackingError, suggestion
from packing.formats.base import FileFormat, RowFormat
from packing.formats.modifiers import REJECTED_ANSWERS, REJECTED_IMAGES
from packing.formats.rows.alpaca import Alpaca
from packing.formats.rows.answer_list import AnswerList
from packing.formats.rows.messages import Messages
from packing.formats.rows.preference import PackedPairs, PreferencePairs, RejectedResponse
from packing.formats.rows.prompt_completion import PromptCompletion
from packing.formats.rows.reward_pairs import PackedRewardPairs, RewardPairs, RewardRejectedResponse
from packing.formats.rows.rollouts import ROLLOUTS, RolloutList, Rollouts
from packing.formats.rows.scored import ScoredExamples
from packing.formats.rows.scored_answers import ScoredAnswers
from packing.formats.rows.text import LabelledPieces, PlainText
from packing.formats.rows.tokens import Packed, PackedExamples, TokenIds
from packing.formats.rows.top_k import AxolotlTopKRows, PackedTopKRows, TopKRows
from packing.formats.rows.unpaired import UNPAIRED, Labelled, LabelledList, UnpairedPairs, UnpairedRejectedResponse

_LISTS_WITH_VALUES = [AnswerList(["rewards"]), AnswerList(["labels"]), AnswerList(["rewards", "labels"])]
_SINGLE_ANSWERS = [
    PromptCompletion(),
    Messages("messages", "messages"),
    Messages("sharegpt", "conversations"),
    Messages("pairs", "conversation"),
    Alpaca("alpaca", "instruction", "output"),
    Alpaca("query_response", "query", "response", fallback=True),
]
_ROLLOUTS: list[RowFormat] = [
    *(
        Rollouts(plain, signals)
        for signals in (["reward"], ["advantage"], ["reward", "advantage"])
        for plain in (*_SINGLE_ANSWERS, TokenIds())
    ),
    *map(RolloutList, (["rewards"], ["advantages"], ["rewards", "advantages"])),
]
_UNPAIRED: list[RowFormat] = [
    *map(Labelled, _SINGLE_ANSWERS),
    LabelledList(["labels"]),
    LabelledList(["rewards", "labels"]),
    UnpairedPairs(),
    UnpairedRejectedResponse(),
]

FORMATS: list[RowFormat] = [
    PlainText(),
    TokenIds(),
    Packed(),
    Messages("messages", "messages"),
    Messages("sharegpt", "conversations"),
    Messages("pairs", "conversation"),
    Alpaca("alpaca", "instruction", "output"),
    PromptCompletion(),
    Alpaca("query_response", "query", "response", fallback=True),
    LabelledPieces(),
    AnswerList(),
    *_LISTS_WITH_VALUES,
    *map(PackedExamples, _LISTS_WITH_VALUES),
    PreferencePairs(),
    RejectedResponse(),
    PackedPairs(),
    RewardPairs(),
    RewardRejectedResponse(),
    PackedRewardPairs(has_margins=False),
    PackedRewardPairs(has_margins=True),
    *_UNPAIRED,
    PackedExamples(_UNPAIRED[0]),
]


def _scored_forms(row_formats: list[RowFormat]) -> list[RowFormat]:
    """Make the formats in which what `score` writes of these is read back, if they are only for an objective."""
    originals = [row_format for row_format in row_formats if row_format.only_for_objective and not row_format.prepacked]
    distinct = {(original.name, original.output_columns): original for original in originals}
    return [
        ScoredAnswers(original) if original.name == UNPAIRED else ScoredExamples(original)
        for original in distinct.values()
    ]


FORMATS += [ScoredExamples(TokenIds()), *_scored_forms(FORMATS)]
FORMATS += [TopKRows(), AxolotlTopKRows(), PackedTopKRows()]  # no reference is taken from these
FORMATS += [*_ROLLOUTS, PackedExamples(_ROLLOUTS[0])]  # nor from these: `score` reads them as plain rows

ANY_FORMAT = "any"  # what `auto` becomes for `score`: rows that only some objective trains on are read as it reads them

_SET_OBJECTIVE = "Set train.objective=dpo, or another objective for such rows"
_LISTED_COLUMNS = 40  # in a message
_LISTED_CHARS = 60  # of each


def add_format(row_format: RowFormat) -> None:
    """Add a row format, in place of any that has the same name and the same required parts.

    If it has columns of its own or is only for an objective, what `pack` writes of it can be read back under its name.
    """
    for column in row_format.output_columns:
        if column.name in RESERVED_COLUMN_NAMES and column != REJECTED:
            raise ValueError(f"The row format '{row_format.name}' cannot give a column '{column.name}': it is taken.")
    added = [row_format]
    if row_format.has_own_packed_form and not row_format.prepacked:
        added.append(PackedExamples(row_format))
    added += _scored_forms([row_format])
    replaced = {(new.name, new.required) for new in added}
    FORMATS[:] = [old for old in FORMATS if (old.name, old.required) not in replaced] + added


def is_only_for_objective(name: str) -> bool:
    """Tell whether the format of this name is one that only an objective chooses."""
    return any(row_format.name == name and row_format.only_for_objective for row_format in FORMATS)


def fitting_formats(present: list[str], source: SourceConfig) -> list[FileFormat]:
    """List the formats that a file with the columns `present` may have.

    Names match whatever their case, though an exact match wins. A format that requires all the parts of another, and
    more, wins over that one.
    """
    if source.format == ANY_FORMAT:
        return _fitting_for_any_objective(present, source)
    ignored = _ignored_columns(source)
    present = [name for name in present if _spelling(name) not in ignored]
    column_by_name = {_spelling(name): name for name in present} | {name: name for name in present}
    column_of_part = {}
    for part, name in ({part: part for part in _all_parts()} | source.columns).items():
        if column := column_by_name.get(name) or column_by_name.get(name.lower()):
            column_of_part[part] = column
    if not source.columns.keys() <= column_of_part.keys():
        return []

    def columns_for(row_format: RowFormat) -> dict[str, str]:
        """Add the parts that the file has under one of this format's other names for them."""
        by_alias: dict[str, str] = {}
        for part, aliases in row_format.aliases.items():
            columns = [column_by_name[alias] for alias in aliases if alias in column_by_name]
            if unmapped := [column for column in columns if column not in source.columns.values()]:
                by_alias[part] = unmapped[0]
        return by_alias | column_of_part

    candidates = [
        row_format
        for row_format in _allowed_formats(source)
        if set(row_format.required) <= columns_for(row_format).keys() and source.columns.keys() <= set(row_format.parts)
    ]
    if source.format == ROLLOUTS:  # the ids are what was sampled, and any text beside them is their decoding
        candidates = [row_format for row_format in candidates if row_format.tokenized] or candidates
    candidates = [row_format for row_format in candidates if not row_format.fallback] or candidates
    candidates = [row_format for row_format in candidates if not row_format.aliases] or candidates
    return [
        _file_format(row_format, columns_for(row_format), source, ignored)
        for row_format in candidates
        if not any(set(row_format.required) < set(other.required) for other in candidates)
    ]


def _fitting_for_any_objective(present: list[str], source: SourceConfig) -> list[FileFormat]:
    """Prefer the objective's format that reads the most columns, so that a pair keeps its margin, to a plain one."""
    as_plain = source.model_copy(update={"format": "auto"})
    plain = fitting_formats(present, as_plain)
    if plain:  # `columns` may name one side of a pair, which leaves the other out
        source = source.model_copy(update={"ignore_columns": sorted(_ignored_columns(as_plain))})
    names = dict.fromkeys(row_format.name for row_format in FORMATS if row_format.only_for_objective)
    del names[ROLLOUTS]
    by_name = [fitting_formats(present, source.model_copy(update={"format": name})) for name in names]
    return max(filter(None, by_name), key=lambda fitting: len(fitting[0].columns), default=plain)


def find_format(where: str, present: list[str], source: SourceConfig) -> FileFormat:
    """Give the one format of the file `where`, or raise an error that says what to set."""
    parts = _all_parts()
    for part in source.columns:
        if part not in parts:
            hint = suggestion(part, parts) or f" The keys are: {', '.join(sorted(parts))}."
            raise PackingError(f"Unknown key '{part}' in the columns of {source.path}.{hint}")

    fitting = fitting_formats(present, source)
    if source.format == ANY_FORMAT:
        if fitting and fitting[0].kind.only_for_objective:
            source = source.model_copy(update={"format": fitting[0].kind.name})
        else:
            source = source.model_copy(update={"format": "auto"})
    elif source.format == "auto":
        _refuse_scores_of_bad_answers(where, present, source)
    if len(fitting) > 1 and len({file_format.kind.name for file_format in fitting}) == 1:
        choices = ", or as ".join(" + ".join(file_format.kind.required) for file_format in fitting)
        raise PackingError(f"{where} can be read as {choices}. List the unwanted in the source's `ignore_columns`.")
    if len(fitting) > 1:
        names = " and ".join(file_format.kind.name for file_format in fitting)
        raise PackingError(f"The columns of {where} fit the formats {names}. Set the source's `format` to one.")
    # These would also fit plain packs, and the rejected answers would be trained on.
    has_packed_pairs = {"seq_lengths", CONTINUES, REJECTED.name} <= _usable_columns(present, source)
    if has_packed_pairs and not is_only_for_objective(source.format):
        raise PackingError(f"{where} holds packed preference pairs. {_SET_OBJECTIVE}.")
    if not fitting:
        raise PackingError(_why_no_format_fits(where, present, source))
    return fitting[0]


def _refuse_scores_of_bad_answers(where: str, present: list[str], source: SourceConfig) -> None:
    """Refuse scored pairs and their like as plain token rows, in which the rejected answers would be trained on."""
    for file_format in fitting_formats(present, source.model_copy(update={"format": ANY_FORMAT})):
        row_format = file_format.kind
        if isinstance(row_format, ScoredExamples) and row_format.only_for_objective:
            raise PackingError(
                f"{where} holds scored rows of the format {row_format.name}. {_SET_OBJECTIVE}. To train on "
                "every answer, good or bad, set the source's `format` to tokens."
            )


def check_types(where: str, schema: pa.Schema, file_format: FileFormat) -> None:
    """Refuse the file if a column that the format reads is there twice, or has a type that will not do."""
    for part, column in file_format.named.items():
        if schema.names.count(column) > 1:
            raise PackingError(f"{where} has two columns named '{column}'.")
        arrow_type = schema.field(column).type
        if arrow_type != pa.null() and (wanted := file_format.kind.expected_type(part, arrow_type)):
            raise PackingError(f"The column '{column}' of {where} holds {arrow_type}, but {part} needs {wanted}.")


def _spelling(name: str) -> str:
    return name.strip().lower()


def _all_parts() -> set[str]:
    return {part for row_format in FORMATS for part in row_format.parts}


def _allowed_formats(source: SourceConfig) -> list[RowFormat]:
    if source.format == "auto":
        return [row_format for row_format in FORMATS if not row_format.only_for_objective]
    if named := [row_format for row_format in FORMATS if row_format.name == source.format]:
        return named
    names = ", ".join(dict.fromkeys(row_format.name for row_format in FORMATS))
    raise PackingError(f"The `format` of {source.path} should be auto or one of {names}, not '{source.format}'.")


def _ignored_columns(source: SourceConfig) -> frozenset[str]:
    """Name the columns that the user has left out on purpose, in lower case."""
    ignored = {_spelling(name) for name in source.ignore_columns}
    mapped = {_spelling(name) for name in source.columns.values()}
    names_one_side = any(name.startswith(("chosen", "rejected")) for name in mapped)
    if names_one_side and not is_only_for_objective(source.format):  # so the pair's other side is not wanted
        ignored |= {*REJECTED_ANSWERS, REJECTED_IMAGES} - mapped
    return frozenset(ignored)


def _usable_columns(present: list[str], source: SourceConfig) -> set[str]:
    return {_spelling(name) for name in present} - {name.lower() for name in source.ignore_columns}


def _file_format(
    row_format: RowFormat, column_of_part: dict[str, str], source: SourceConfig, ignored: frozenset[str]
) -> FileFormat:
    parts = row_format.required + row_format.optional
    columns = {part: column_of_part[part] for part in parts if part in column_of_part}
    # A column that plays another part is no modifier, such as `label` under `columns: {completion: label}`.
    taken = {*columns.values(), *(column_of_part[part] for part in source.columns)}
    modifiers = {
        part: column_of_part[part]
        for part in row_format.modifiers
        if part in column_of_part and (part in source.columns or column_of_part[part] not in taken)
    }
    return FileFormat(row_format, columns, modifiers, ignored, as_chat=source.as_chat is True)


def _why_no_format_fits(where: str, present: list[str], source: SourceConfig) -> str:
    shown = ", ".join(name[:_LISTED_CHARS] for name in present[:_LISTED_COLUMNS])
    listing = f"Its columns are: {shown or 'none'}."
    for column in source.columns.values():
        if column.lower() in (name.lower() for name in source.ignore_columns):
            return f"The column '{column}' of {where} is in both `columns` and `ignore_columns`."
        if column.lower() not in map(_spelling, present):
            return f"{where} has no column '{column}'. {listing}"

    allowed = _allowed_formats(source)
    if is_only_for_objective(source.format):
        usable = _usable_columns(present, source) | source.columns.keys()
        # The nearest of the objective's formats. What `pack` and `score` write is not for the user to make.
        choices = [row_format for row_format in allowed if not isinstance(row_format, Packed | ScoredExamples)]
        wanted = max(choices or allowed, key=lambda row_format: len(usable.intersection(row_format.required)))
        what = allowed[0].description or f"the format {wanted.name}"
        missing = [part for part in wanted.required if part not in usable] or wanted.required
        mapping = ", ".join(f"{part}: my_{part}" for part in missing)
        return (
            f"{where} lacks the columns of {what}, {' + '.join(wanted.required)}, which this train.objective needs. "
            f"{listing} Say which to use in the source's `columns`, such as {{{mapping}}}."
        )
    if {"chosen", "rejected"} <= _usable_columns(present, source) and not source.columns:
        return (
            f"{where} holds preference pairs, in 'chosen' and 'rejected'. {_SET_OBJECTIVE}. For the "
            "chosen answers alone, set the source's `columns`, such as to {completion: chosen} or {messages: chosen}."
        )
    # One that only adds columns to another need not be named.
    simplest = [row_format for row_format in allowed if not row_format.output_columns] or allowed
    needs = "; ".join(" + ".join(row_format.required) for row_format in simplest)
    return (
        f"{where} lacks the columns of a known format ({needs}). {listing} Say which to use in the "
        "source's `columns`, such as {text: body} or {prompt: question, completion: answer}. With "
        "`as_chat: true` those two become a chat, and with `as_chat: false` they are joined as they are."
    )
