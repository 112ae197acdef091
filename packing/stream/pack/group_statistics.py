"""Giving each rollout the mean and the deviation of its group's rewards.

This is done before packing, where a block still has every rollout of the group: also one that keeps no target, or is
dropped as too long. After that, an example's advantage does not depend on its pack, its step or its rank.
"""

from dataclasses import replace

import numpy as np

from packing.core.columns import GROUP_KEYS, OPENS_ROLLOUT, Columns
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import run_starts, sums
from packing.core.rollouts import (
    ADVANTAGE,
    GROUP_DEVIATION,
    GROUP_MEAN,
    GROUP_SHARE,
    GROUP_SIZE,
    OLD_LOG_PROBS,
    ROLLOUT_REWARD,
)
from packing.stream.pack.bundles import count_earlier_copies
from packing.stream.pack.tokenized import Tokenized

_ROUNDING = 1e-12  # rewards are equal if they deviate by no more than this share of their mean, as 0.1 + 0.2 and 0.3 do
_NO_GROUP = Problem(
    "the row has a reward, and is in no group to compare it with",
    "it needs a `group` or a prompt, and the source's `group_by` may not be none; or give it an `advantage`",
)
_NO_OLD_LOG_PROBS = Problem("'old_log_probs' is null or missing", "other rows of its group have it")


def with_group_statistics(table: Documents, *, is_own_group: np.ndarray, is_prepacked: np.ndarray) -> Documents:
    """Fill in the size, mean and deviation of the groups of a block's rollouts, each of whose examples is one segment.

    Both masks are [rows]. A row that `is_own_group` is a list of answers. One that `is_prepacked` keeps its values.
    """
    table = _refuse_ungrouped_rewards(table, is_prepacked)
    table = _refuse_lacking_old_log_probs(table, _number_groups(table, is_own_group), is_prepacked)
    groups = _number_groups(table, is_own_group)
    is_sound = table.lengths > 0

    def sum_over_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups]

    rewards = table.columns[ROLLOUT_REWARD]
    opens_rollout = table.columns[OPENS_ROLLOUT] & is_sound
    has_reward = opens_rollout & ~np.isnan(rewards)
    reward_counts = sum_over_group(has_reward)
    means = sum_over_group(np.where(has_reward, rewards, 0)) / np.maximum(reward_counts, 1)
    squares = sum_over_group(np.where(has_reward, rewards - means, 0) ** 2)
    deviations = np.sqrt(squares / np.maximum(reward_counts - 1, 1))
    deviations[deviations <= _ROUNDING * np.abs(means)] = 0

    largest_advantages = np.zeros(len(groups))
    largest_by_segment = np.fmax.reduceat(np.abs(table.columns[ADVANTAGE]), table.offsets[:-1][is_sound])
    np.fmax.at(largest_advantages, groups[is_sound], largest_by_segment)
    statistics = {
        GROUP_SIZE: sum_over_group(opens_rollout),
        GROUP_MEAN: np.where(reward_counts > 0, means, np.nan),
        GROUP_DEVIATION: np.where(reward_counts > 0, deviations, largest_advantages[groups]),
    }
    return _with_new_values(table, statistics, is_prepacked)


def with_group_shares(tokenized: Tokenized, *, is_own_group: np.ndarray, is_prepacked: np.ndarray) -> Tokenized:
    """Fill in `GROUP_SHARE`, once it is known which rollouts are cut or dropped. The masks are as above."""
    table = tokenized.segments
    kept_stops = np.repeat(table.offsets[tokenized.bounds[:-1]] + tokenized.kept, tokenized.segment_counts)
    keeps_target = table.count_targets((kept_stops - table.offsets[:-1]).clip(0, table.lengths)) > 0
    groups = _number_groups(table, is_own_group)
    shares = keeps_target / np.maximum(np.bincount(groups, keeps_target)[groups], 1)
    table = _with_new_values(table, {GROUP_SHARE: shares}, is_prepacked)
    return replace(tokenized, segments=table.without_columns(OPENS_ROLLOUT))


def _with_new_values(table: Documents, statistics: Columns, is_prepacked: np.ndarray) -> Documents:
    columns = {
        column: np.where(is_prepacked[table.rows], table.columns[column], values).astype(column.dtype)
        for column, values in statistics.items()
    }
    return table.with_columns(columns)


def _refuse_ungrouped_rewards(table: Documents, is_prepacked: np.ndarray) -> Documents:
    lacks_advantage = sums(np.isnan(table.columns[ADVANTAGE]), table.offsets) > 0
    is_refused = lacks_advantage & (table.column(GROUP_KEYS) == 0) & ~is_prepacked[table.rows]
    return table.mark_bad(dict.fromkeys(table.rows[is_refused].tolist(), _NO_GROUP))


def _refuse_lacking_old_log_probs(table: Documents, groups: np.ndarray, is_prepacked: np.ndarray) -> Documents:
    """Refuse a rollout that would go unclipped while others of its group, perhaps from another file, are clipped."""
    has_old = sums(~np.isnan(table.columns[OLD_LOG_PROBS]), table.offsets) > 0
    is_refused = ~has_old & (np.bincount(groups, has_old)[groups] > 0) & (table.lengths > 0) & ~is_prepacked[table.rows]
    return table.mark_bad(dict.fromkeys(table.rows[is_refused].tolist(), _NO_OLD_LOG_PROBS))


def _number_groups(table: Documents, is_own_group: np.ndarray) -> np.ndarray:
    """Give [examples]: the number of each one's group, from 0. A rollout that is in none is a group of its own.

    Where a mixture repeats a source within the block, each repeat has its own groups.
    """
    keys = table.column(GROUP_KEYS)
    repeats = count_earlier_copies(table.origins[run_starts(table.rows)])[table.rows]
    own_rows = np.where(is_own_group[table.rows], table.rows, -1)
    own_rollouts = np.where(keys == 0, table.columns[OPENS_ROLLOUT].cumsum(), -1)
    _, numbers = np.unique(np.stack([keys, repeats, own_rows, own_rollouts], axis=1), axis=0, return_inverse=True)
    return numbers.ravel()
