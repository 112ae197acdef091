"""Reading the rule of one of transformers' attention masks, at lengths that no short pass could show.

A rule is a function of the indices (batch, head, query, key) that says whether the query sees the key.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from packing.model.isolation.check import UnfitModel

MaskRule = Callable[..., Tensor]
_SAMPLED_QUERIES = 7


@dataclass(frozen=True)
class CausalMask:
    """A mask that varlen kernels can apply."""

    window: int | None  # a sliding window, with the token itself; None: every earlier token is seen


def read_mask_rule(rule: MaskRule, seq_len: int, device: torch.device) -> CausalMask | None:
    """Return the mask that a rule makes for `seq_len` tokens, or None if it is of another kind, such as chunks."""
    keys = torch.arange(seq_len, device=device)
    spread = torch.linspace(0, seq_len - 1, _SAMPLED_QUERIES, device=device).round().long()
    # Each query's neighbour is tried too, because a chunk's last token sees as much as under a sliding window.
    queries = torch.cat([(spread - 1).clamp_min(0), spread])[:, None]
    zero = keys.new_zeros(())
    visible = rule(zero, zero, queries, keys).expand(len(queries), seq_len)
    if (visible & (keys > queries)).any():
        raise UnfitModel("its attention is not causal: tokens see later tokens")
    window = int(visible[-1].sum())
    if window == 0 or not torch.equal(visible, (keys <= queries) & (queries - keys < window)):
        return None
    return CausalMask(window if window < seq_len else None)


@dataclass(frozen=True)
class RuleForAnyLength:
    """A rule that was made in a short pass, extended to any length.

    A rule may look each token up in a table that is as long as its pass, to tell text from images.
    """

    rule: MaskRule

    def __call__(self, *indices: Tensor) -> Tensor:
        with _RepeatLastEntry():
            return self.rule(*indices)


class _RepeatLastEntry(TorchFunctionMode):
    """Makes a lookup past the end of a table give the table's last entry."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not Tensor.__getitem__:
            return function(*args, **kwargs)
        table, index = args
        if table.is_meta:  # with no values, the rule is read as that of plain text
            text_entry = 0 if table.dtype == torch.bool else -1
            return torch.full((), text_entry, dtype=table.dtype)
        indices = index if isinstance(index, tuple) else (index,)
        if all(isinstance(along_dim, Tensor) and along_dim.dtype == torch.long for along_dim in indices):
            index = tuple(along_dim.clamp_max(size - 1) for along_dim, size in zip(indices, table.shape, strict=False))
        return function(table, index, **kwargs)
