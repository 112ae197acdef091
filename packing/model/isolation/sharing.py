"""Whether a prepared model gives the same results when a pack's common prefixes are computed once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.core.errors import PackingError, brief
from packing.core.prefixes import PrefixTree
from packing.model.agreement import first_reason
from packing.model.attention.backends import autocast, random_states
from packing.model.failures import is_machine_failure
from packing.model.isolation.check import Check, Logits, awakened, ordinary_ids, watching_embeddings
from packing.model.isolation.regroup import regrouped
from packing.model.packed import Batch, make_batch

_GRADIENT_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.3}  # over its norm, at the embeddings
DROPOUT = "it has dropout or other noise, which each document must draw for itself"


def not_exact(reason: str) -> PackingError:
    return PackingError(f"train.share_prefixes=true would not be exact for this model: {reason}. Set it to auto.")


def carries_state(model: Any) -> str | None:
    names = sorted({type(each).__name__ for each in regrouped(model)})
    return f"{' and '.join(names)} must see each document whole" if names else None


def why_not_shared(check: Check, tolerance: float, agree: bool = False) -> str | None:
    """`tolerance` is the isolation check's, for logits. `agree`: with the other ranks."""
    if reason := carries_state(check.model):
        return reason
    try:
        with awakened(check.packed):
            reason = _fault(check, tolerance)
    except Exception as error:  # a model or a kernel may raise anything
        if is_machine_failure(error):
            raise
        reason = f"a branching pack raises {type(error).__name__}: {brief(error)}"
        getattr(check.packed, "reset_iter_state", lambda: None)()  # FSDP's
    check.packed.train().zero_grad(set_to_none=True)
    return first_reason(reason, agree)


def _fault(check: Check, tolerance: float) -> str | None:
    """Every pass runs, whatever the others have shown, since under FSDP each is a collective."""
    ids, lengths, foreign = _branching(check)
    plain, shared = (make_batch(ids, ids, lengths, check.device, share=each) for each in (False, True))
    before = random_states(check.device)
    with torch.no_grad(), autocast(check.device, check.dtype):
        check.packed.train()(plain)
        noisy = not all(map(torch.equal, before, random_states(check.device)))
    check.packed.eval()
    difference = check.steady_difference(*_logits(check, 0), tolerance, lambda: _logits(check, 1))
    right, gradient = (_gradient(check, each) for each in (plain, shared))
    watched = np.arange(len(ids)) < lengths[0]
    strays = _gradient(check, make_batch(ids, ids, lengths, check.device, watched, share=True))[foreign]
    if noisy:
        return DROPOUT
    if strays.any():
        return "a document's loss then depends on another branch"
    if not difference <= tolerance:
        return f"the logits of a branching pack differ by {difference:.1e} of their spread"
    if not (difference := float((gradient - right).norm() / right.norm())) <= _GRADIENT_TOLERANCE[check.dtype]:
        return f"the gradient of a branching pack differs by {difference:.1e} of its norm"
    return None


@torch.no_grad()
def _logits(check: Check, seed: int) -> tuple[Logits, Logits]:
    """With sharing, and without."""
    ids, lengths, _ = _branching(check, seed)
    plain, shared = (make_batch(ids, ids, lengths, check.device, share=each).inputs() for each in (False, True))
    places = PrefixTree.of(ids, lengths).places.tolist()
    with autocast(check.device, check.dtype):
        return [check.logits_at(places, **shared)], [check.logits_at(slice(None), **plain)]


def _branching(check: Check, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A pack with branches at two depths, a copy and a bare prefix; and the ids that its first segment lacks."""
    ordinary, rng = ordinary_ids(check.model)[:256], np.random.default_rng(seed)  # their bytes sort as they do
    low, own, high = np.array_split(ordinary[ordinary < max(256, ordinary[2] + 1)], 3)
    first = rng.choice(own, min(23, check.seq_len))
    trunk, bough = first[: len(first) // 2], first[: 3 * len(first) // 4]
    parts = [(trunk, low), (bough, low), (trunk, high), (first[:0], high)]
    others = [np.append(start, rng.choice(kind, min(5, check.seq_len - len(start)))) for start, kind in parts]
    segments = [first, *others, others[0], trunk]
    return np.concatenate(segments), np.array(list(map(len, segments))), np.append(low, high)


def _gradient(check: Check, batch: Batch) -> Tensor:
    """At the embeddings, summed for each id."""
    size = int(ordinary_ids(check.model)[:256].max()) + 1
    with watching_embeddings(check.model, size) as sums, autocast(check.device, check.dtype):
        loss = check.packed(batch).total
    loss.backward()
    return sums[0]
