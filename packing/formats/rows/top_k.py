"""Token rows that carry a teacher's likeliest tokens: from `score --top-k`, from axolotl, or from `pack`.

Each token has a list of entries, which describes the prediction of that token. The lists may differ in length.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from packing.core.columns import CONTINUES, GROUP_KEYS, TOP_IDS, TOP_LOG_PROBS, Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import offsets_of, ranges, runs_at
from packing.formats.base import RowBatch
from packing.formats.rows.token_reader import TokenReader
from packing.formats.rows.tokens import Packed, TokenIds
from packing.sources.column_types import integers
from packing.sources.parquet import VOCABULARY
from packing.sources.records import BadRow, parse_json

# Which of the batch's tokens, padding included, each is. It follows the tokens while padding and bad rows are removed.
_PLACES = Column("top_k_places", "token", np.int64)
_MASK = "target_mask"
_PADDING_LOG_PROB = -1e8  # and below. axolotl pads with -inf and with -1e9.
_MOST_TOTAL_PROBABILITY = 1.02  # which allows for log-probabilities that were stored in 16 bits


class TopKRows(TokenIds):
    """What `score --top-k` writes."""

    name = "top_k"
    description = "rows with a teacher's top k, as `packing score --top-k` writes them (or set train.teacher)"
    only_for_objective = True
    output_columns = (TOP_IDS, TOP_LOG_PROBS)
    ids_part = TOP_IDS.name
    log_probs_part = TOP_LOG_PROBS.name
    required: tuple[str, ...] = ("input_ids", ids_part, log_probs_part)
    notes: tuple[str, ...] = (
        *("source", "file", "row", "segment", CONTINUES),
        *("log_probs", "log_prob", "target_tokens", "tokens_digest"),
    )
    may_lack_entries = False  # whether a target may have none. It then has no divergence.

    def _read(self, rows: RowBatch, vocab_size: int) -> Documents:
        lists, problems = self._lists_of_columns(rows) if rows.columnar else self._lists_of_records(rows)
        lengths = integers(lists["input_ids"].cast(pa.large_list(pa.int64()), safe=False).value_lengths())
        offsets = offsets_of(lengths)
        names = rows.format.named
        entries = {}
        for part in (self.ids_part, self.log_probs_part, _MASK):
            if part in lists or part != _MASK:
                entries[part], misaligned_rows = _spread(lists.pop(part, pa.nulls(len(lengths))), lengths)
                for row in misaligned_rows.tolist():
                    problems.setdefault(row, Problem(f"'{names.get(part, part)}' has another length than 'input_ids'"))
        lists[_PLACES.name] = pa.LargeListArray.from_arrays(offsets, np.arange(offsets[-1]))

        documents = TokenReader(lists, names, problems).documents(vocab_size, (_PLACES, GROUP_KEYS))
        places = documents.columns[_PLACES]
        width = max(1, *(values.shape[1] for values in entries.values()))
        entries = {part: _widened(values[places], width) for part, values in entries.items()}
        return self._with_entries(documents.without_columns(_PLACES), entries, rows, vocab_size)

    def _with_entries(
        self, documents: Documents, entries: dict[str, np.ndarray], rows: RowBatch, vocab_size: int
    ) -> Documents:
        """Check the targets' entries, and add them as columns. `entries` are [tokens, k], with NaN for none."""
        ids = entries[self.ids_part]
        log_probs = entries[self.log_probs_part]
        is_listed = ~(np.isnan(ids) & np.isnan(log_probs)) & (ids != TOP_IDS.fill) & ~(log_probs <= _PADDING_LOG_PROB)
        if _MASK in entries:
            is_listed &= entries[_MASK] != 0
        is_target = documents.is_target
        has_entries = is_listed.any(axis=1)
        is_used = is_listed & is_target[:, None]
        if VOCABULARY in (rows.batch.schema.metadata or {}):
            # The tokenizer is known to be ours, so such an id only pads the teacher's embedding. It joins the rest.
            is_used &= ~(ids >= vocab_size)

        used_ids = np.where(is_used, ids, np.nan)
        totals = np.exp(np.minimum(log_probs, 1), where=is_used, out=np.zeros_like(log_probs)).sum(axis=1)
        ids_name = f"'{rows.format.named[self.ids_part]}'"
        log_probs_name = f"'{rows.format.named[self.log_probs_part]}'"
        faults = {
            f"{ids_name} seems shifted by one: a token's entries should describe that token, and not the next": (
                _ends_of_shifted_runs(is_target, has_entries)
            ),
            f"{ids_name} has no entry for a target": is_target & ~has_entries & (not self.may_lack_entries),
            f"{ids_name} and {log_probs_name} differ in length for a target, or hold a null": (
                (is_used & np.isnan(ids + log_probs)).any(axis=1)
            ),
            f"{ids_name} has an id outside the model's vocabulary of {vocab_size}": (
                ((used_ids < 0) | (used_ids >= vocab_size)).any(axis=1)
            ),
            f"{log_probs_name} are no log-probabilities, since they add up to over 1": totals > _MOST_TOTAL_PROBABILITY,
            f"{ids_name} has an id twice for one target": (np.diff(np.sort(used_ids), axis=1) == 0).any(axis=1),
        }
        if _MASK in entries:
            faults[f"'{_MASK}' is too short for a target"] = (is_used & np.isnan(entries[_MASK])).any(axis=1)

        columns = {
            TOP_IDS: np.nan_to_num(used_ids.clip(-1, vocab_size), nan=-1).astype(np.int32),
            TOP_LOG_PROBS: np.where(is_used, log_probs, 0).astype(np.float32),
        }
        documents = replace(documents, columns=documents.columns | columns)
        return documents.mark_bad(_first_faults(documents, faults))

    def _declared(self, part: str) -> Column | None:
        return {self.ids_part: TOP_IDS, self.log_probs_part: TOP_LOG_PROBS, _MASK: TOP_LOG_PROBS}.get(part)

    def _read_numbers(self, cell: object, part: str, column_name: str) -> np.ndarray | list:
        if not self._declared(part):
            return super()._read_numbers(cell, part, column_name)
        item_type = pa.float64() if self._takes_fractions(part) else pa.int64()
        try:
            lists = pa.array([parse_json(cell, f"'{column_name}'") if isinstance(cell, str) else cell])
            if not self.expected_type(part, lists.type):
                return lists.cast(pa.list_(pa.list_(item_type))).to_pylist()[0]
        except (pa.ArrowException, OverflowError):
            pass
        raise BadRow(f"'{column_name}' is not a list of lists of {'integers' if part == self.ids_part else 'numbers'}")


class AxolotlTopKRows(TopKRows):
    """What axolotl's knowledge distillation makes of a dataset. Only a chat's last answer has entries there."""

    ids_part = "target_token_ids"
    log_probs_part = "target_logprobs"
    required = ("input_ids", ids_part, log_probs_part)
    optional = (*TokenIds.optional, _MASK)
    notes = ("length",)
    may_lack_entries = True


class PackedTopKRows(TopKRows):
    """What `pack` writes of either."""

    required = (*TopKRows.required, "seq_lengths")
    optional = Packed.optional
    modifiers = Packed.modifiers
    notes = Packed.notes
    prepacked = True
    gives_prompts = False
    may_lack_entries = True


def _spread(lists: pa.Array, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay a column of lists of lists out as [tokens, the longest inner list], with NaN where there is no value.

    Also returns the rows that have not as many inner lists as `lengths` says. All their values are left out.
    """
    lists = lists.cast(pa.large_list(pa.large_list(pa.float64())), safe=False)
    is_aligned = integers(lists.value_lengths()) == lengths
    inner = lists.filter(is_aligned).flatten()
    sizes = integers(inner.value_lengths())
    tokens = ranges(offsets_of(lengths)[:-1][is_aligned], lengths[is_aligned])
    sizes_by_token = np.zeros(lengths.sum(), np.int64)
    sizes_by_token[tokens] = sizes
    values = np.full((len(sizes_by_token), sizes.max(initial=0)), np.nan)
    values[np.arange(values.shape[1]) < sizes_by_token[:, None]] = inner.flatten().to_numpy(zero_copy_only=False)
    return values, np.flatnonzero(~is_aligned)


def _widened(values: np.ndarray, width: int) -> np.ndarray:
    return np.pad(values, ((0, 0), (0, width - values.shape[1])), constant_values=np.nan)


def _ends_of_shifted_runs(is_target: np.ndarray, has_entries: np.ndarray) -> np.ndarray:
    """Mark the last token of each run of targets whose entries begin a token early, and end a token early.

    axolotl has stored them in both ways. Only the rows themselves can show which.
    """
    steps = np.diff(is_target.astype(np.int8), append=0)
    before_runs = np.flatnonzero(steps == 1)  # a first token is no target, so every run has one before it
    run_ends = np.flatnonzero(steps == -1)
    is_shifted = np.zeros(len(is_target), bool)
    is_shifted[run_ends] = has_entries[before_runs] & ~has_entries[run_ends]
    return is_shifted


def _first_faults(documents: Documents, faults: dict[str, np.ndarray]) -> dict[int, Problem]:
    """Give each row's first fault. `faults` has a mask over the tokens, by its reason."""
    offsets = documents.row_offsets
    problems: dict[int, Problem] = {}
    for reason, is_wrong in faults.items():
        places = np.flatnonzero(is_wrong)
        rows, firsts = np.unique(runs_at(offsets, places), return_index=True)
        for row, place in zip(rows.tolist(), places[firsts].tolist(), strict=True):
            problems.setdefault(row, Problem(reason, f"at token {place - offsets[row]}"))
    return problems
