"""Rows for GRPO: sampled answers, each with a reward or an advantage, and perhaps the sampler's log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from packing.core.columns import OPENS_ROLLOUT
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import run_starts
from packing.core.rollouts import ADVANTAGE, OLD_LOG_PROBS, ROLLOUT_COLUMNS, ROLLOUT_REWARD
from packing.formats.base import FileFormat, RowBatch, RowFormat, spread_over_tokens
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_segments import segments_of, tokenize_segments
from packing.formats.modifiers import number_of
from packing.formats.prompted import Prompted
from packing.formats.rows.answer_list import AnswerList, read_list
from packing.formats.rows.messages import refuse_omissions
from packing.sources.records import BadRow, Record, parse_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ROLLOUTS = "rollouts"  # the name of all formats in this file

_GROUP = "group"
_OLD = OLD_LOG_PROBS.name
_OTHER_NAMES_OF_OLD = ("old_logprobs", "old_per_token_logps")
_LARGEST_VALUE = float(np.finfo(np.float32).max)
_CLEARLY_ABOVE_ZERO = 1e-3


@dataclass(frozen=True)
class _Numbers:
    """One cell's number or list of numbers."""

    column: str
    values: np.ndarray  # [] or [count]


@dataclass(frozen=True)
class _Rollout:
    """What a row says of one answer, beside its tokens."""

    reward: float
    advantage: _Numbers | None
    old_log_probs: _Numbers | None
    is_real: np.ndarray | None = None  # of a token row that has padding: its `attention_mask`


class Rollouts(RowFormat):
    """The rows of another format, each one rollout. `signals` are "reward", "advantage" or both."""

    name = ROLLOUTS
    description = "rollouts with a `reward` or an `advantage`"
    aliases = {"reward": ("rewards",), "advantage": ("advantages",), _OLD: _OTHER_NAMES_OF_OLD}  # noqa: RUF012
    notes = ("text", "finished", "prompt")
    output_columns = ROLLOUT_COLUMNS
    only_for_objective = True
    group_part = _GROUP

    def __init__(self, plain: RowFormat, signals: Sequence[str]) -> None:
        self.plain = plain
        self.required = (*plain.required, *signals)
        self.optional = (*plain.optional, _OLD)
        # A row of JSON may have a key that the file's first rows lack. As a modifier it is seen, and refused.
        absent_signals = (part for part in ("reward", "advantage") if part not in signals)
        self.modifiers = (*plain.modifiers, _GROUP, *absent_signals)
        self.compares_rows = "advantage" not in signals
        self.answers = plain.answers
        self.fallback = plain.fallback
        self.has_prompts = plain.has_prompts
        self.gives_prompts = plain.gives_prompts
        self.tokenized = plain.tokenized
        self.keeps_rows_together = plain.keeps_rows_together

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        return self.plain.read_cells(row, file_format)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        names = rows.format.named

        def rollout_of(row: Record) -> _Rollout:
            _refuse_unexpected_parts(row, names, ("reward", "advantage", _GROUP))
            mask = _read_numbers(row, "attention_mask", names)
            return _Rollout(
                reward=_read_reward(row, "reward", names),
                advantage=_read_numbers(row, "advantage", names),
                old_log_probs=_read_old_log_probs(row, names),
                is_real=None if mask is None else mask.values != 0,
            )

        return _with_rollout_columns(self.plain.documents(rows, encoder), rows.map(rollout_of))

    def prompts(self, rows: RowBatch, last_turn: bool) -> list[Prompted]:
        return self.plain.prompts(rows, last_turn)

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        return self.plain.expected_type(part, arrow_type) if part in self.plain.parts else None

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        return self.plain.checked_texts(rows, encoder, reference)

    def ignored_keys(self, rows: RowBatch, encoder: RowEncoder) -> set[str]:
        return self.plain.ignored_keys(rows, encoder)

    def blank_answers(self, rows: RowBatch) -> list[set[str]]:
        return self.plain.blank_answers(rows)


class RolloutList(AnswerList):
    """A prompt with a list of rollouts. `signals` are "rewards", "advantages" or both, each with an entry for each."""

    name = ROLLOUTS
    aliases = {**AnswerList.aliases, "advantages": ("advantage",), _OLD: _OTHER_NAMES_OF_OLD}  # noqa: RUF012
    only_for_objective = True
    group_part = _GROUP

    def __init__(self, signals: Sequence[str]) -> None:
        super().__init__()
        self.required = (*self.required, *signals)
        self.optional = (*self.optional, _OLD)
        self.output_columns = ROLLOUT_COLUMNS
        self._absent_parts = ()
        absent_signals = (part for part in ("rewards", "advantages") if part not in signals)
        chat_modifiers = (part for part in self.modifiers if part not in ("rewards", "labels"))
        self.modifiers = (*chat_modifiers, _GROUP, *absent_signals)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        names = rows.format.named

        def answers_of(row: Record) -> list[tuple[list[Rendered], _Rollout]]:
            _refuse_unexpected_parts(row, names, ("rewards", "advantages", _GROUP))
            chats = self.chats(row)
            lists = {
                part: read_list(row[part], names.get(part, part), names["completions"], len(chats))
                for part in ("rewards", "advantages", _OLD)
                if part in row
            }
            answers = []
            for number, chat in enumerate(chats):
                cells = {part: items[number] for part, items in lists.items()}
                rollout = _Rollout(
                    reward=_read_reward(cells, "rewards", names),
                    advantage=_read_numbers(cells, "advantages", names),
                    old_log_probs=_read_old_log_probs(cells, names),
                )
                segments = [chat] if isinstance(chat, Rendered) else segments_of(encoder, chat)
                answers.append((refuse_omissions(encoder, segments), rollout))
            return answers

        by_row = [[(row, row)] if isinstance(row, Problem) else row for row in rows.map(answers_of)]
        documents = tokenize_segments(encoder, [segments for row in by_row for segments, _ in row], rows.images)
        documents = _with_rollout_columns(documents, [rollout for row in by_row for _, rollout in row])
        return documents.merge_rows(np.array([len(row) for row in by_row], np.int64))


def _refuse_unexpected_parts(row: Record, names: dict[str, str], parts: Sequence[str]) -> None:
    for part in parts:
        if part in row and part not in names:
            raise BadRow(f"the row has '{part}', which the first rows of its file lack")


def _read_reward(cells: Record, part: str, names: dict[str, str]) -> float:
    """Give NaN if the rows have no rewards."""
    reward = _read_numbers(cells, part, names)
    if reward is None:
        return np.nan
    if reward.values.ndim:
        raise BadRow(f"'{reward.column}' has a list in place of one number for an answer")
    return float(reward.values)


def _read_old_log_probs(cells: Record, names: dict[str, str]) -> _Numbers | None:
    old = _read_numbers(cells, _OLD, names)
    if old is None and _OLD in names:
        raise BadRow(f"'{names[_OLD]}' is null or missing", "other rows have it")
    if old is not None and not old.values.ndim:
        raise BadRow(f"'{old.column}' is one number", "it needs one for each token or for each target")
    return old


def _read_numbers(cells: Record, part: str, names: dict[str, str]) -> _Numbers | None:
    """Read a cell as a finite number or a list of them. Give None if there is no such cell."""
    if part not in cells:
        return None
    column = names.get(part, part)
    cell = cells[part]
    if isinstance(cell, str):  # in a CSV file
        cell = parse_json(cell, f"'{column}'") if cell.lstrip().startswith("[") else number_of(cell)
    try:
        values = np.asarray(cell, float)  # a null becomes NaN
    except (TypeError, ValueError, OverflowError):
        values = None
    if values is None or values.ndim > 1:
        raise BadRow(f"'{column}' is neither a number nor a list of numbers", f"{cells[part]!r:.40}")
    wrong = np.flatnonzero(~(np.abs(values) <= _LARGEST_VALUE))
    if len(wrong):
        detail = f"{values[wrong[0]]} at index {wrong[0]}" if values.ndim else f"{cells[part]!r:.40}"
        raise BadRow(f"'{column}' has a value that is not a finite number", detail)
    return _Numbers(column, values)


def _with_rollout_columns(documents: Documents, rollouts: Sequence[_Rollout | Problem]) -> Documents:
    """Add each row's rollout to its tokens. A row may have several segments, each an example."""
    is_target = documents.is_target
    rewards = np.full(len(documents), np.nan, ROLLOUT_REWARD.dtype)
    advantages = documents.column(ADVANTAGE)
    old_log_probs = documents.column(OLD_LOG_PROBS)

    problems = {}
    for row, (start, stop) in enumerate(pairwise(documents.row_offsets.tolist())):
        rollout = rollouts[row]
        if row in documents.problems:
            continue
        if isinstance(rollout, Problem):
            problems[row] = rollout
            continue
        rewards[row] = rollout.reward
        targets = is_target[start:stop]
        try:
            if rollout.advantage:
                advantages[start:stop] = _for_each_token(rollout.advantage, targets, rollout.is_real)
            if rollout.old_log_probs:
                old_log_probs[start:stop] = _for_each_token(rollout.old_log_probs, targets, rollout.is_real)
                _refuse_losses(old_log_probs[start:stop][targets], rollout.old_log_probs.column)
        except BadRow as bad:
            problems[row] = bad.problem

    columns = {
        ROLLOUT_REWARD: rewards[documents.rows],
        OPENS_ROLLOUT: run_starts(documents.rows),
        ADVANTAGE: advantages,
        OLD_LOG_PROBS: old_log_probs,
    }
    return documents.with_columns(columns).mark_bad(problems)


def _for_each_token(numbers: _Numbers, is_target: np.ndarray, is_real: np.ndarray | None) -> np.ndarray:
    """Spread a number, or one for each token or target, to [tokens], with 0 where a token is no target."""
    values = numbers.values
    if values.ndim and is_real is not None and len(values) == len(is_real):
        values = values[is_real]
    by_token = spread_over_tokens(values, is_target) if values.ndim else values
    if by_token is None:
        raise BadRow(
            f"'{numbers.column}' has neither a value for each token nor one for each target",
            f"{len(values)} values for {len(is_target)} tokens, of which {is_target.sum()} are targets",
        )
    return np.where(is_target, by_token, 0)


def _refuse_losses(log_probs: np.ndarray, column: str) -> None:
    """Refuse cross-entropies or probabilities in the place of the targets' log-probabilities."""
    if len(log_probs) and log_probs.min() > _CLEARLY_ABOVE_ZERO:
        raise BadRow(f"'{column}' is above 0 for every target, so it holds no log-probabilities")
