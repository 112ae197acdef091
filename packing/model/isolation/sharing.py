"""The check that a prepared model gives the same results when a pack's common prefixes are computed once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from packing.core.errors import PackingError, brief
from packing.core.prefixes import PrefixTree
from packing.model.agreement import first_reason, gather_from_ranks
from packing.model.batch import Batch, make_batch
from packing.model.devices import autocast, random_states
from packing.model.failures import is_machine_failure, recover_from_failed_pass
from packing.model.isolation.check import IsolationCheck, LogitPair
from packing.model.isolation.instruments import EmbeddingGradient, noise_in_zero_weights, ordinary_ids
from packing.model.isolation.leaks import find_unchanged
from packing.model.isolation.regroup import on_whole_paths, regrouped, state_passing_candidates, why_prefixes_stay_apart
from packing.model.structure import layer_list

DROPOUT_REASON = "it has dropout or other noise, which each document must draw for itself"

_GRADIENT_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.3}  # over its norm, at the embeddings
_BYTE_VALUES = 256
_FIRST_LENGTH = 23  # of the branching pack's first document
_BRANCH_LENGTH = 5
# Of the layers' weights. Each token that the rest of the model saves, a module on whole paths computes once more in
# backward, which is a third of its work. So it breaks even at three times the rest.
_MOST_WEIGHTS_ON_PATHS = 0.75


def inexact_sharing_error(reason: str) -> PackingError:
    return PackingError(f"train.share_prefixes=true would not be exact for this model: {reason}. Set it to auto.")


def why_not_shared(check: IsolationCheck, tolerance: float, agree: bool = False) -> str | None:
    """Say why sharing prefixes would change this model's maths. None if it would not.

    `tolerance` is the isolation check's, for logits. With `agree`, all ranks get the same answer. A model that is tried
    is left in training mode, and its scans in the fastest way that is exact: passing their state on, or on whole paths.
    """
    if reason := why_prefixes_stay_apart(check.model):
        return reason
    regroupings = regrouped(check.model)
    for regrouping in regroupings.values():
        regrouping.passes_state = False
    if scans := _find_state_passing(check, agree):
        for module in scans:
            regroupings[module].passes_state = True
        reason = _try_branching_pack(check, tolerance, agree)
        if reason in (None, DROPOUT_REASON):
            return reason
        for module in scans:
            regroupings[module].passes_state = False
    return _try_branching_pack(check, tolerance, agree)


def why_sharing_saves_nothing(model: nn.Module) -> str | None:
    """Return a reason if most of the layers' work is in modules that see each path whole, as Mamba's is."""
    modules = nn.ModuleList(on_whole_paths(model))
    weights_on_paths = sum(weight.numel() for weight in modules.parameters())
    layer_weights = sum(weight.numel() for weight in layer_list(model).parameters())
    if weights_on_paths > _MOST_WEIGHTS_ON_PATHS * layer_weights:
        return f"{type(modules[0]).__name__} must see each path whole, which leaves nothing to save"
    return None


def describe_sharing(model: nn.Module) -> str:
    """Tell the user that prefixes are shared, and how by the modules that mix tokens outside varlen attention."""
    ways = set()
    for module, regrouping in regrouped(model).items():
        way = "passes a prefix's state to its branches" if regrouping.passes_state else "sees each path whole"
        ways.add(f"{type(module).__name__} {way}")
    return "; ".join(["on", *sorted(ways)])


def _find_state_passing(check: IsolationCheck, agree: bool) -> list[nn.Module]:
    """Return the modules of each class that, on every rank, gives the output of whole paths by passing its state on."""
    candidates = state_passing_candidates(check.model)
    if not candidates:
        return []
    batch = _BranchingPack.draw(check).to_batch(share=True)
    exact = []
    try:
        with noise_in_zero_weights(check.packed):
            exact = find_unchanged(check.packed, candidates, batch, check.dtype, passes_state=True)
    except Exception as error:  # a model may raise anything. The check meets it too, and names it.
        if is_machine_failure(error):
            raise
        recover_from_failed_pass(check.packed)
    failed = {type(module).__name__ for module in candidates if module not in exact}
    if agree:
        failed = failed.union(*gather_from_ranks(failed))
    return [module for module in candidates if type(module).__name__ not in failed]


def _try_branching_pack(check: IsolationCheck, tolerance: float, agree: bool) -> str | None:
    """Say what is wrong with the results of a branching pack, in the way of sharing that is installed."""
    try:
        with noise_in_zero_weights(check.packed):
            reason = _find_fault(check, tolerance)
    except Exception as error:  # a model or a kernel may raise anything
        if is_machine_failure(error):
            raise
        reason = f"a branching pack raises {type(error).__name__}: {brief(error)}"
        recover_from_failed_pass(check.packed)
    check.packed.train()
    check.packed.zero_grad(set_to_none=True)
    return first_reason(reason, agree)


@dataclass(frozen=True)
class _BranchingPack:
    """A pack with branches at two depths of its first document, a copy of a document, and a bare prefix."""

    ids: np.ndarray
    lengths: np.ndarray
    branch_ids: np.ndarray  # the ids that the branches are drawn from, and that the first document lacks
    device: torch.device

    @classmethod
    def draw(cls, check: IsolationCheck, seed: int = 0) -> "_BranchingPack":
        # A tree sorts its documents by their bytes, and ids of one byte sort as their bytes do. So a branch of low ids
        # comes before the first document in the tree, and one of high ids after it.
        vocabulary = ordinary_ids(check.model)[:_BYTE_VALUES]
        id_limit = max(_BYTE_VALUES, vocabulary[2] + 1)  # at least three ids are needed
        low_ids, middle_ids, high_ids = np.array_split(vocabulary[vocabulary < id_limit], 3)
        rng = np.random.default_rng(seed)

        def branch_off(prefix: np.ndarray, branch_ids: np.ndarray) -> np.ndarray:
            length = min(_BRANCH_LENGTH, check.seq_len - len(prefix))
            return np.append(prefix, rng.choice(branch_ids, length))

        first = rng.choice(middle_ids, min(_FIRST_LENGTH, check.seq_len))
        short_prefix = first[: len(first) // 2]
        long_prefix = first[: 3 * len(first) // 4]
        branches = [
            branch_off(short_prefix, low_ids),
            branch_off(long_prefix, low_ids),
            branch_off(short_prefix, high_ids),
            branch_off(first[:0], high_ids),
        ]
        documents = [first, *branches, branches[0], short_prefix]
        lengths = np.array([len(document) for document in documents])
        return cls(np.concatenate(documents), lengths, np.append(low_ids, high_ids), check.device)

    def to_batch(self, share: bool, weight: float | np.ndarray = 1.0) -> Batch:
        return make_batch(self.ids, self.ids, self.lengths, self.device, weight=weight, share=share)


def _find_fault(check: IsolationCheck, tolerance: float) -> str | None:
    # Every pass runs, whatever the others have shown, since under FSDP each is a collective.
    pack = _BranchingPack.draw(check)
    plain = pack.to_batch(share=False)
    shared = pack.to_batch(share=True)
    has_noise = _draws_random_numbers(check, plain)
    check.packed.eval()
    logit_difference = check.steady_difference(
        _logit_pair(check, seed=0), tolerance, lambda: _logit_pair(check, seed=1)
    )
    if regrouped(check.model):
        check.packed.train()  # some kernels of scans are used only in training
    plain_gradient = _embedding_gradient(check, plain)
    shared_gradient = _embedding_gradient(check, shared)
    in_first_document = np.arange(len(pack.ids)) < pack.lengths[0]
    first_document_gradient = _embedding_gradient(check, pack.to_batch(share=True, weight=in_first_document))

    if has_noise:
        return DROPOUT_REASON
    if first_document_gradient[pack.branch_ids].any():
        return "a document's loss then depends on another branch"
    if not logit_difference <= tolerance:  # NaN fails too
        return f"the logits of a branching pack differ by {logit_difference:.1e} of their spread"
    gradient_difference = float((shared_gradient - plain_gradient).norm() / plain_gradient.norm())
    if not gradient_difference <= _GRADIENT_TOLERANCE[check.dtype]:
        return f"the gradient of a branching pack differs by {gradient_difference:.1e} of its norm"
    return None


@torch.no_grad()
def _draws_random_numbers(check: IsolationCheck, batch: Batch) -> bool:
    """Whether a pass in training mode moves a random generator."""
    states_before = random_states(check.device)
    check.packed.train()
    with autocast(check.device, check.dtype):
        check.packed(batch)
    states_after = random_states(check.device)
    return not all(torch.equal(before, after) for before, after in zip(states_before, states_after, strict=True))


@torch.no_grad()
def _logit_pair(check: IsolationCheck, seed: int) -> LogitPair:
    """Return the logits of every token of a branching pack, with sharing and without."""
    pack = _BranchingPack.draw(check, seed)
    places_in_tree = PrefixTree.of(pack.ids, pack.lengths).places.tolist()
    with autocast(check.device, check.dtype):
        shared_logits = check.logits_at(places_in_tree, **pack.to_batch(share=True).inputs())
        plain_logits = check.logits_at(slice(None), **pack.to_batch(share=False).inputs())
    return LogitPair(actual=[shared_logits], expected=[plain_logits])


def _embedding_gradient(check: IsolationCheck, batch: Batch) -> Tensor:
    """Return the loss's gradient at the embeddings, summed for each id: [ids, hidden]."""
    gradient = EmbeddingGradient(id_count=int(ordinary_ids(check.model)[:_BYTE_VALUES].max()) + 1)
    with gradient.watching(check.model), autocast(check.device, check.dtype):
        loss = check.packed(batch).total
    loss.backward()
    return gradient.by_id
