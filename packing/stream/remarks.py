"""Telling the user, at the start, what of their data is ignored, left out or repeated."""

from collections import Counter
from collections.abc import Mapping, Sequence

from packing.core.columns import LOSS_WEIGHTS
from packing.core.console import notice, warn
from packing.core.errors import PackingError
from packing.core.problems import Problem
from packing.formats.chat.reasoning import REASONING
from packing.formats.chat.settings import ChatSettings
from packing.formats.chat.style import Style
from packing.formats.modifiers import OF_CHATS
from packing.formats.rows.answer_list import LABEL, REWARD
from packing.formats.rows.preference import EQUAL_SIDES
from packing.stream.pack.row_tokenizer import RowTokenizer
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.blocks import Chunk
from packing.stream.read.forecast import Forecast, weight_changes
from packing.stream.read.overlap import find_overlaps
from packing.stream.read.sample import Sample
from packing.stream.read.source import Source
from packing.stream.spec import Remarks, StreamSpec

_MAX_NAMES = 40
_MAX_NAME_CHARS = 80
_MANY_PASSES = 4.05  # four epochs are fine, and the forecast may be a little over


def remarks_on(
    tokenize: RowTokenizer,
    samples: Sequence[Sample],
    tokenized: Sequence[Tokenized],
    styles: list[Style],
    shared: float,
) -> Remarks:
    """Gather what the sample has shown. `samples` and `tokenized` have an entry for each source."""
    ignored = {}
    weighted = []
    omitted: dict[str, tuple[dict[str, int], int]] = {}
    rewards = {}
    bad_answers = {}
    for source, drawn, sample in zip(tokenize.sources, samples, tokenized, strict=True):
        documents = sample.documents
        values = sample.segments.columns
        if REWARD in values:
            rewards[source.name] = source.formats[0].columns.get("rewards", REWARD.name)
        if LABEL in values and not (drawn.whole and values[LABEL].all()):
            bad_answers[source.name] = source.formats[0].columns.get("labels", LABEL.name)
        ignored_names = _ignored_names(source, drawn.chunks, tokenize)
        if ignored_names:
            ignored[source.name] = ignored_names
        if LOSS_WEIGHTS in documents.columns:
            weighted.append(source.name)
        omissions = Counter(what for row_omissions in documents.omitted.values() for what in row_omissions)
        omitted[source.name] = (omissions, int(sample.opens_row.sum()))
    return Remarks(
        ignored=ignored,
        weighted=weighted,
        omitted=omitted,
        warnings=_chat_warnings(tokenize, styles),
        shared=shared,
        rewards=rewards,
        bad_answers=bad_answers,
    )


def rating_warnings(spec: StreamSpec) -> list[str]:
    """Say what plain fine-tuning does with rewards and labels, for a command that only looks at the stream."""
    refusals = [f"{text} Until then, a run does not start." for text in _bad_answer_refusals(spec)]
    return _reward_warnings(spec) + refusals


def check_ratings(spec: StreamSpec) -> None:
    """For plain fine-tuning: refuse answers that are labelled as bad, and warn that rewards have no effect."""
    if refusals := _bad_answer_refusals(spec):
        raise PackingError(refusals[0])
    for text in _reward_warnings(spec):
        warn(text)


def _reward_warnings(spec: StreamSpec) -> list[str]:
    return [
        f"train.objective=sft trains on every answer of '{name}' alike, whatever its reward in '{column}'. "
        "train.objective=grpo learns from the rewards, your own objective finds them in targets.columns['reward'], "
        "and the source's `ignore_columns` leaves them out."
        for name, column in spec.remarks.rewards.items()
    ]


def _bad_answer_refusals(spec: StreamSpec) -> list[str]:
    return [
        f"train.objective=sft would also train on the answers of '{name}' that '{column}' marks as bad ones. Use "
        "train.objective=kto, have the source's `transform` return only the good answers and "
        f"no labels, or list '{column}' in its `ignore_columns`."
        for name, column in spec.remarks.bad_answers.items()
    ]


def announce(spec: StreamSpec, evaluation: StreamSpec | None = None) -> None:
    """Do what every command does before it uses a stream: refuse it if it loses too much, or else show its remarks."""
    refuse_losses(spec, evaluation)
    show_remarks(spec, evaluation)


def refuse_losses(spec: StreamSpec, evaluation: StreamSpec | None = None) -> None:
    """Raise if a new stream would lose too many of a source's targets. One that has begun goes on as it began."""
    losses = spec.remarks.losses + (evaluation.remarks.losses if evaluation else ())
    if spec.is_new and losses:
        raise PackingError(str(max(losses, key=lambda loss: loss.fitting_seq_len)))  # its length does for them all


def loss_warnings(spec: StreamSpec) -> list[str]:
    """Say what `refuse_losses` would, for a command that only looks at the stream."""
    return [f"{loss} Until then, a new run does not start." for loss in spec.remarks.losses]


def show_remarks(spec: StreamSpec, evaluation: StreamSpec | None = None) -> None:
    """Show the remarks of the training stream and the evaluation stream, each line once."""
    streams = [spec, evaluation] if evaluation else [spec]
    notes = []
    warnings = []
    for stream in streams:
        notes += describe_remarks(stream)
        warnings += stream.remarks.warnings
    for stream in streams:
        for name, (omitted, sampled_rows) in stream.remarks.omitted.items():
            warnings += omission_warnings(stream.packing.chat, name, omitted, f"of {sampled_rows:,} sampled rows")
    if evaluation:
        warnings += overlap_warnings(spec.sources, evaluation.sources)

    for line in dict.fromkeys(notes):
        notice(line)
    for line in dict.fromkeys(warnings):
        warn(line)


def describe_remarks(spec: StreamSpec) -> list[str]:
    """Return the remarks that are not warnings: which columns are ignored, and which sources weigh their targets."""
    lines = []
    for source_name, names in spec.remarks.ignored.items():
        listed = ", ".join(name[:_MAX_NAME_CHARS] for name in names[:_MAX_NAMES])
        if len(names) > _MAX_NAMES:
            listed += f" and {len(names) - _MAX_NAMES:,} more"
        lines.append(f"Ignored in '{source_name}': {listed}.")
    for source in spec.sources:
        if source.config.as_chat == "auto" and source.formats[0].as_chat:
            lines.append(
                f"The prompts and answers of '{source.name}' are read as chats. "
                "The source's `as_chat: false` joins them as they are, with no template."
            )
    for source in spec.sources:
        if source.group_by == "auto" and not source.lists_answers and not spec.packing.whole_groups:
            lines.append(
                f"Rows of '{source.name}' with the same prompt stay together, so that it is computed once. "
                "The source's `group_by: none` shuffles them apart."
            )
    for source_name in spec.remarks.weighted:
        lines.append(
            f"The loss on '{source_name}' follows the weights in its rows. "
            "The source's `ignore_columns` can leave a column out."
        )
    return lines


def omission_warnings(chat: ChatSettings, source_name: str, omitted: Mapping[str, int], among: str) -> list[str]:
    """Warn of the parts of chats that the template drops. `omitted` counts them, and `among` says in what rows."""
    warnings = []
    for what, count in omitted.items():
        if what == EQUAL_SIDES:
            warnings.append(f"{count:,} {among} of '{source_name}' are pairs with equal sides, and are left out.")
            continue
        if what != REASONING:
            remedy = "Another data.chat_template, or a row function, may keep it."
        elif chat.reasoning in ("last_turn", "drop"):
            continue  # the user has asked for that
        else:
            remedy = (
                "In a new run, data.reasoning=each_turn keeps all of it under any template. "
                "data.reasoning=last_turn keeps that of the last turn and accepts the loss of the rest, "
                "and data.reasoning=drop leaves all out."
            )
        warnings.append(f"In {count:,} {among} of '{source_name}', {what} is left out of the tokens. {remedy}")
    return warnings


def overlap_warnings(training: Sequence[Source], evaluation: Sequence[Source]) -> list[str]:
    """Warn of each file in data.eval whose rows are also trained on."""
    warnings = [
        f"{overlap.location} is in data.eval, and is also trained on, in the source '{overlap.training.name}'."
        for overlap in find_overlaps(training, evaluation)
    ]
    return list(dict.fromkeys(warnings))


def run_warnings(spec: StreamSpec, forecast: Forecast) -> list[str]:
    """Warn of data that the run repeats many times, and of weights that it never reaches."""
    warnings = []
    if spec.reading.weighted:
        for source, passes in zip(spec.sources, forecast.passes, strict=True):
            if passes > _MANY_PASSES and not source.config.max_epochs:
                warnings.append(
                    f"'{source.name}' is repeated {passes:,.1f} times over the run. "
                    "Lower its weight, or give it max_epochs."
                )
    elif max(forecast.passes) > _MANY_PASSES:
        warnings.append(f"The data is repeated {max(forecast.passes):,.1f} times over the run.")

    unreached = [tokens for tokens in weight_changes(spec.sources) if tokens >= forecast.tokens]
    if unreached:
        warnings.append(
            f"The run ends after about {forecast.tokens:,.0f} tokens, "
            f"so the weights for {unreached[0]:,} tokens never apply."
        )
    return warnings


def _chat_warnings(tokenize: RowTokenizer, styles: list[Style]) -> list[str]:
    """Warn of what harms chats. `styles` is empty if the sample has none."""
    warnings = []
    turn_ends = dict.fromkeys(end for style in styles for end in style.text_ends)
    for end in turn_ends:
        if end not in tokenize.encoder.tokenizer.added:
            warnings.append(
                f"The template ends turns with {end}, which is not one token, so generation cannot stop on it. "
                "Put it in model.add_tokens."
            )
    if styles and (tokenize.settings.packer == "wrap" or tokenize.settings.overlong == "split"):
        warnings.append(
            "data.packing=wrap and data.overlong=split cut chats anywhere, so some answers will lose their prompts."
        )
    return warnings


def _ignored_names(source: Source, chunks: list[Chunk], tokenize: RowTokenizer) -> list[str]:
    """Return the columns and message keys that are not read, though the user has not said to ignore them."""
    columns = _unread_columns(source)
    message_keys: set[str] = set()
    # Rows of JSON, and a row function's, have no schema. What they hold shows only in the sampled rows.
    for chunk in chunks:
        rows = source.rows(chunk.file, chunk.rows.batch.take(chunk.kept))
        message_keys |= rows.format.kind.ignored_keys(rows, tokenize.row_encoder)
        if rows.columnar:
            # Of a table's columns, only these remain in doubt: their values may show that they just share a name.
            modifiers = [column for part, column in rows.format.modifiers.items() if part in OF_CHATS]
            rows = source.rows(chunk.file, rows.batch.select(modifiers))
        for record in rows.records:
            if not isinstance(record, Problem):
                columns |= {str(name) for name, value in record.items() if rows.format.ignores(name, value)}
    columns.discard(source.config.group_column or "")
    return sorted(columns) + [f"{key} (in a message)" for key in sorted(message_keys)]


def _unread_columns(source: Source) -> set[str]:
    # Files with the same schema share one format object, so one file can stand for all of them.
    file_by_format = {id(file_format): file for file, file_format in enumerate(source.formats)}
    columns = set()
    for file in file_by_format.values():
        file_format = source.formats[file]
        for name in set(source.files[file].schema.names) - set(source.columns(file)):
            if name.strip().lower() not in file_format.ignored and name not in file_format.kind.notes:
                columns.add(name)
    return columns
