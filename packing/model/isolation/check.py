"""The check that packing leaves a model's maths alone, run on the model and back end that will train."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from packing.core.errors import PackingError
from packing.model.attention.backends import autocast
from packing.model.isolation.regroup import regrouped
from packing.model.packed import Batch, PackedModel, filler_batch, make_batch
from packing.model.structure import base_of, using_attention
from packing.model.weights.matmuls import experts_of

# Root-mean-square difference over the spread of the logits. In bfloat16 this is rounding; leaks are
# caught by the gradient, which is exact in any precision.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-1}
_LENGTHS = (11, 1, 17, 6, 16)  # in groups, the last is padded
_WATCHED = 2  # the segment whose gradient is traced
_LONG_DOCUMENT, _LONG_PACK, _TAIL = 4096, 32768, 17  # eager attention must hold the first
_NAME = "packing_reference"
Logits = list[Tensor]  # each is [tokens, vocabulary]


class Refused(PackingError):
    """The reason why packing in this way would change a model's maths."""


class Unfit(Refused):
    """In any way."""


@dataclass(frozen=True)
class Isolation:
    difference: float
    tolerance: float
    unused_parameters: bool  # such as an indexer's, which DDP must be told to expect
    images: bool = False  # they were checked too

    def __str__(self) -> str:
        return (
            f"packed and separate logits{', also with images,' * self.images} differ by {self.difference:.1e} "
            f"(limit {self.tolerance:.0e}), and no gradient reaches another document or a later token"
        )


class Check:
    """On a pack of short documents; and on one as long as a micro-batch, where a top-k or a chunk first shows."""

    def __init__(self, packed: PackedModel, dtype: torch.dtype, seq_len: int, forward_tokens: float = 0) -> None:
        self.packed, self.model, self.dtype, self.seq_len = packed, base_of(packed.model), dtype, seq_len
        self.device = next(packed.parameters()).device
        self.short = self.batch(np.minimum(_LENGTHS, seq_len))
        size, tail = min(seq_len, _LONG_DOCUMENT), min(seq_len, _TAIL)
        whole, rest = divmod(max(int(min(max(seq_len, forward_tokens), _LONG_PACK)) - tail, 2), size)
        self.long = self.batch(np.array([size] * whole + [rest] * bool(rest) + [tail]))

    def batch(self, lengths: np.ndarray, seed: int = 0, **options: Any) -> Batch:
        ids = np.random.default_rng(seed).choice(ordinary_ids(self.model), lengths.sum())
        return make_batch(ids, ids, lengths, self.device, **options)

    def __call__(self, weight_gradients: bool) -> Isolation:
        """The weights' gradients take most of the time. Only DDP and FSDP cannot go without them."""
        packed, tolerance = self.packed.eval(), TOLERANCE[self.dtype]
        separate = self._reference_logits()
        if not all(each.isfinite().all() for each in separate):
            raise Unfit("its logits are not finite even without packing, so its weights are damaged")
        together = self._logits(together=True)
        with _frozen([] if weight_gradients else packed.parameters()):
            self._trace_gradient()
            unused = any(each.requires_grad and each.grad is None for each in packed.parameters())
            if any(each.native for each in regrouped(packed).values()):  # some kernels are used only in training
                packed.train()
                self._trace_gradient()
        packed.eval().zero_grad(set_to_none=True)
        difference = self.steady_difference(
            together, separate, tolerance, lambda: (self._logits(together=True, seed=1), self._reference_logits(seed=1))
        )
        if difference > tolerance and self.dtype == torch.bfloat16:
            # A few models magnify any rounding. Packing may be as far off as their own attention is, without it.
            with using_attention(self.model, "eager"):
                tolerance = max(tolerance, self.difference(self._logits(together=False), separate))
        if not difference <= tolerance:
            raise Refused(
                f"a document's logits in a pack differ from its logits alone, by {difference:.1e} of their spread"
            )
        with torch.no_grad(), autocast(self.device, self.dtype):
            losses = packed(self.short).token_losses
        full_losses = F.cross_entropy(together[0][self.short.predictors], self.short.targets, reduction="none")
        if not torch.allclose(losses, full_losses, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype]):
            raise Refused("the loss computed from its head differs from the loss of its own logits")
        return Isolation(difference, tolerance, unused)

    def steady_difference(
        self, actual: Logits, expected: Logits, tolerance: float, redraw: Callable[[], tuple[Logits, Logits]]
    ) -> float:
        """`redraw` gives the same two, for other ids in the same places.

        In a trained model the odd token magnifies bfloat16's rounding tenfold, and which one does depends on the ids
        and the hardware. A fault of packing shows at the same places for any ids. So each place may have a second draw.
        """
        difference = self.difference(actual, expected)
        if self.dtype != torch.bfloat16 or not difference > tolerance:
            return difference
        closer = [_closer(*each) for each in zip(actual, expected, *redraw(), strict=True)]
        return self.difference([each[0] for each in closer], [each[1] for each in closer])

    def difference(self, actual: Logits, expected: Logits) -> float:
        """The largest. Most of bfloat16's rounding moves all of a token's logits alike, which changes no probability.

        Counted, it would bring a sound model to the edge of refusal. So would the few tokens that rounding sends to
        other experts, and there the median token stands for all.
        """
        pairs = [(_centred(a), _centred(b)) for a, b in zip(actual, expected, strict=True)]
        if self.dtype == torch.bfloat16 and experts_of(self.model):
            return float(
                np.max([((a - b).norm(dim=-1) / b.norm(dim=-1).clamp_min(1e-30)).median().item() for a, b in pairs])
            )
        return float(np.max([relative_difference(a, b) for a, b in pairs]))

    def _reference_logits(self, seed: int = 0) -> Logits:
        with reference_attention(self.model, self.dtype):
            return self._logits(together=False, seed=seed)

    @torch.no_grad()
    def _logits(self, together: bool, seed: int = 0) -> Logits:
        """Of the short pack; and of the long one, at the ends of its first and last documents."""
        short, long = (self.batch(np.array(each.segments.lengths), seed) for each in (self.short, self.long))
        lengths, tokens = long.segments.lengths, long.input_ids.shape[1]
        tail = min(lengths[0], lengths[-1])
        with autocast(self.device, self.dtype):
            if together:
                ends = [*range(lengths[0] - tail, lengths[0]), *range(tokens - tail, tokens)]
                return [
                    self.logits_at(slice(None), **short.inputs()),
                    *self.logits_at(ends, **long.inputs()).split(tail),
                ]
            few, many = (each.input_ids.split(list(each.segments.lengths), dim=1) for each in (short, long))
            return [
                torch.cat([self.logits_at(slice(None), input_ids=each, use_cache=False) for each in few]),
                *(self.logits_at(slice(-tail, None), input_ids=each, use_cache=False) for each in (many[0], many[-1])),
            ]

    def logits_at(self, places: Any, **inputs: Any) -> Tensor:
        if self.packed.logit_map is None:
            return self.packed(**inputs).logits[0, places].float()
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, places]):
            return self.packed(**inputs).logits[0].float()

    def _trace_gradient(self) -> None:
        """The loss of a segment's first half must have no gradient at all in other segments' embeddings, or later.

        The embedding may see the tokens in any order, so the three kinds are told apart by their ids.
        """
        lengths = np.array(self.short.segments.lengths)
        start = int(lengths[:_WATCHED].sum())
        token = start + (int(lengths[_WATCHED]) - 1) // 2
        rng, sizes = np.random.default_rng(0), (start, token + 1 - start, lengths.sum() - token - 1)
        earlier, own, later = (rng.choice(ordinary_ids(self.model)[kind::3], size) for kind, size in enumerate(sizes))
        ids = np.concatenate([earlier, own, later])
        batch = make_batch(ids, ids, lengths, self.device)
        watched = (batch.predictors >= start) & (batch.predictors <= token)
        with watching_embeddings(self.model, int(ids.max()) + 1) as sums, autocast(self.device, self.dtype):
            loss = self.packed(replace(batch, weights=watched.float())).total
        loss.backward()
        reach = sums[0]
        if not reach.isfinite().all() or not reach[own].any():
            raise Refused("its gradient is not finite, or does not reach its embeddings")
        if reach[later].any():
            raise Refused("a token's loss depends on later tokens")
        if reach[earlier].any():
            raise Refused("a document's loss depends on the documents before it")

    def rare_weights(self) -> set[str]:
        """The names of those that get a gradient from a document of some length, and none from a filler."""
        used = []
        for batch in (self.batch(np.array([min(self.seq_len, 300)])), filler_batch(self.device)):
            with autocast(self.device, self.dtype):
                loss = self.packed(batch).total
            loss.backward()
            used.append({name for name, each in self.model.named_parameters() if each.grad is not None})
            self.packed.zero_grad(set_to_none=True)
        return used[0] - used[1]


def ordinary_ids(model: Any) -> np.ndarray:
    """Ids for a check to draw from: not those that stand for an image, say."""
    configs = (model.config, model.config.get_text_config())
    named = [value for each in configs for key, value in vars(each).items() if "token_i" in key]
    size = min(len(model.get_input_embeddings().weight), configs[1].vocab_size)
    return np.setdiff1d(np.arange(3, min(size, 1 << 12)), [each for each in named if isinstance(each, int)])


@contextmanager
def watching_embeddings(model: Any, ids: int) -> Iterator[list[Tensor]]:
    """After backward, the list holds the gradient at the embeddings, summed for each id below `ids`."""
    sums: list[Tensor] = []

    def watch(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
        def note(gradient: Tensor) -> None:
            sums[0].index_add_(0, args[0].flatten().clamp_max(ids - 1), gradient.flatten(0, -2).float())

        sums[:] = sums or [output.new_zeros(ids, output.shape[-1], dtype=torch.float32)]
        output.requires_grad_().register_hook(note)
        return output.clone()  # some models scale it in place

    with model.get_input_embeddings().register_forward_hook(watch):
        yield sums


def refuse_to_slice(model: Any) -> None:
    if names := sorted({type(each).__name__ for each in regrouped(model)}):
        raise PackingError(
            f"train.sequence_parallel is unsupported for {type(model).__name__}: {' and '.join(names)} must see "
            "each document whole."
        )


@torch.no_grad()
def check_sequence_parallel(packed: PackedModel, dtype: torch.dtype, seq_len: int, group: Any) -> None:
    refuse_to_slice(packed.model)
    check, lengths = Check(packed.eval(), dtype, seq_len), np.minimum(_LENGTHS, seq_len)
    with autocast(check.device, dtype):
        whole, sliced = (packed(check.batch(lengths, group=each)).total for each in (None, group))
    packed.train()
    torch.distributed.all_reduce(sliced, group=group)
    if not torch.isclose(sliced, whole, rtol=TOLERANCE[dtype] / 10):
        raise PackingError(
            f"{type(packed.model).__name__} gives another loss under train.sequence_parallel, so it cannot use it."
        )


@contextmanager
def awakened(packed: nn.Module) -> Iterator[None]:
    """Meanwhile no weight that trains is all zero. A gate that starts so would hide a leak until it had learnt."""
    shards = [getattr(each, "_local_tensor", each).detach() for each in packed.parameters() if each.requires_grad]
    zeros, generator = [each for each in shards if not each.any()], torch.Generator().manual_seed(0)
    for each in zeros:
        each.copy_(1e-2 * torch.randn(each.shape, generator=generator))
    try:
        yield
    finally:
        for each in zeros:
            each.zero_()


@contextmanager
def _frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in [each for each in parameters if each.requires_grad]:
            stack.callback(each.requires_grad_(False).requires_grad_)
        yield


def relative_difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / _centred(expected).norm().clamp_min(1e-30)).item()


def _closer(actual: Tensor, expected: Tensor, other: Tensor, other_expected: Tensor) -> tuple[Tensor, Tensor]:
    """At each place, the draw whose two sides agree better."""
    first = (_centred(actual - expected).norm(dim=-1) < _centred(other - other_expected).norm(dim=-1))[:, None]
    return actual.where(first, other), expected.where(first, other_expected)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


def reference_attention(model: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Eager is the only attention that every model implements in full.

    In bfloat16 it rounds its scores, which fused kernels do not, and for a model with large scores, such as Pythia,
    that is by far the larger error. So there it gets the same rounded inputs as a kernel, and computes in float32.
    A model whose own attention runs in training gets that name, since sparse attention asks for it.
    """
    varlen = [each for each in model.modules() if hasattr(each, "packing_setting")]
    known = varlen and all(map(_own_eager, varlen)) and not any(e.attends for e in regrouped(model).values())
    return using_attention(model, _NAME if known and dtype == torch.bfloat16 else "eager")


def _own_eager(module: nn.Module) -> Any:
    homes = (sys.modules.get(each.__module__) for each in type(module).__mro__)
    return next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)


def _in_float32(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(query.device.type, enabled=False):
        states = (each.bfloat16().float() for each in (query, key, value))
        return _own_eager(module)(module, *states, *args, **kwargs)[0].bfloat16(), None


AttentionInterface.register(_NAME, _in_float32)
AttentionMaskInterface.register(_NAME, eager_mask)
