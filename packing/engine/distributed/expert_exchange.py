"""The all-to-all that takes tokens to the ranks of their experts, and brings the results back.

A token travels once to each rank that has any of its experts, and that rank returns their weighted sum. The host waits
once a layer, for the sizes.

Recomputation keeps those sizes. Selective checkpointing also keeps the tokens that a rank has received, while a layer
that is recomputed whole sends them again. A layer that is compiled in pieces, such as a hybrid's scan layer, repeats
both its sizes and its exchange.

In a compiled backward pass, the exchanges run beside the recomputation and the experts' weight gradients. In the
forward pass only the sorting, and any shared expert, run beside them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from packing.compat.torch_collectives import assume, start_all_to_all, wait_for
from packing.model.weights.experts.fan_out import copy_rows, fan_out, sum_copies
from packing.model.weights.experts.forward import compute_dtype, run_experts

# What recomputation and the planner go by: in a layer, this operator is followed by so many all-to-alls on the way to
# the experts, and then by one on the way back.
READ_SIZES = "read_exchange_sizes"
OUTWARD_EXCHANGES = 3


def forward_with_exchange(
    _former: Any, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run a layer's experts, of which this rank has `experts.num_experts`. The router's choices are [tokens, k]."""
    group = experts.exchange_group
    ranks = experts.exchange_ranks
    held = experts.num_experts
    rank_ids = torch.arange(ranks, device=top_k_index.device)

    pairs_for, goes_to = _destinations(top_k_index, rank_ids, held)
    counts = torch.stack([goes_to.sum(dim=0), pairs_for.sum(dim=0)], dim=1)
    sizes, top_k_index = read_sizes(counts, top_k_index, held, group)
    for size in sizes:
        assume(size >= 1)
    sent_sizes = sizes[:ranks]
    received_sizes = sizes[ranks:-1]
    pair_count = sizes[-1]

    _, goes_to = _destinations(top_k_index, rank_ids, held)
    to_ranks = fan_out(torch.where(goes_to, rank_ids, ranks), ranks, copies=sum(sent_sizes))
    choices = top_k_index[to_ranks.sources]  # [sent rows, k]
    is_there = choices // held == to_ranks.keys[:, None]
    ids_there = torch.where(is_there, choices % held, held)
    weights_there = torch.where(is_there, copy_rows(top_k_weights.float(), to_ranks), 0)
    rows = copy_rows(hidden_states.to(compute_dtype(experts, hidden_states)), to_ranks)

    # In this order, the ids are sorted while the rows are on their way. In backward, the rows' gradients go last, and
    # the experts' weight gradients are computed meanwhile.
    ids = start_all_to_all(ids_there.int(), received_sizes, sent_sizes, group)
    rows = start_all_to_all(rows, received_sizes, sent_sizes, group)
    weights = start_all_to_all(weights_there, received_sizes, sent_sizes, group)
    pairs = fan_out(wait_for(ids), held, copies=pair_count)
    outputs = run_experts(experts, wait_for(rows), pairs, wait_for(weights), updates={})

    returned = wait_for(start_all_to_all(outputs, sent_sizes, received_sizes, group))
    return sum_copies(returned, to_ranks).to(hidden_states.dtype)


def _destinations(top_k_index: Tensor, rank_ids: Tensor, held: int) -> tuple[Tensor, Tensor]:
    """Return how many of each token's experts each rank has, and whether the token goes there. Both [tokens, ranks].

    The first token goes to every rank, so that no tensor is ever empty, which would need a graph of its own.
    """
    pairs_for = (top_k_index[:, :, None] // held == rank_ids).sum(dim=1)
    is_first = torch.arange(top_k_index.shape[0], device=top_k_index.device) == 0
    return pairs_for, (pairs_for > 0) | is_first[:, None]


def read_sizes(counts: Tensor, top_k_index: Tensor, held: int, group: str) -> tuple[list[int], Tensor]:
    """Tell each rank its `counts` [ranks, 2] of rows and of pairs of a row and an expert, and wait for theirs.

    Returns the rows for each rank, the rows from each rank and the pairs here, in one list; and a copy of the choices.
    Recomputation keeps both. A recomputed router may round otherwise, and its choices would not fit these sizes.
    """
    sizes, top_k_index = read_exchange_sizes(counts, top_k_index, held, group)
    return sizes.tolist(), top_k_index


def even_sizes(tokens: int, top_k: int, held: int, ranks: int) -> list[int]:
    """Return the list of `read_sizes` for a router that chooses every set of experts equally often."""
    share_elsewhere = math.comb(held * (ranks - 1), top_k) / math.comb(held * ranks, top_k)
    rows = max(round(tokens * (1 - share_elsewhere)), 1)
    return [*[rows] * (2 * ranks), tokens * top_k]


@torch.library.custom_op(f"packing_experts::{READ_SIZES}", mutates_args=())
def read_exchange_sizes(counts: Tensor, top_k_index: Tensor, held: int, group: str) -> tuple[Tensor, Tensor]:
    """The sizes are on the host, so reading each of them costs no further wait. `held` is for the planner."""
    one_each = [1] * len(counts)
    kept_index = top_k_index.clone(memory_format=torch.contiguous_format)
    received = wait_for(start_all_to_all(counts.contiguous(), one_each, one_each, group))
    sent, received = torch.stack([counts, received]).cpu()
    # With no pair at all, the experts run on one slot that is not in use, and so has a weight of 0.
    pair_count = received[:, 1].sum(dim=0, keepdim=True).clamp(min=1)
    return torch.cat([sent[:, 0], received[:, 0], pair_count]), kept_index


@read_exchange_sizes.register_fake
def _shapes(counts: Tensor, top_k_index: Tensor, held: int, group: str) -> tuple[Tensor, Tensor]:
    return counts.new_empty(2 * counts.shape[0] + 1, device="cpu"), top_k_index.new_empty(top_k_index.shape)
