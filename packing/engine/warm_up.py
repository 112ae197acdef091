"""Before step 1: try the largest micro-batch, compile, and check the compiled step against the eager one."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs, offsets_of
from packing.engine.engine import TrainStep
from packing.engine.settings import StepSettings
from packing.model.attention.backends import random_states
from packing.model.attention.kernel_calls import MOST_KEYS_PER_TOKEN, MOST_SEGMENTS
from packing.model.isolation.regroup import regrouped
from packing.model.isolation.vision_check import made_up
from packing.objectives.base import stand_in_for
from packing.stream.batching.steps import RankStep

# Relative, of the loss and of the gradient's norm. In bfloat16 the compiler rounds less often than eager code does.
_TOLERANCES = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (5e-2, 5e-1)}
_CHECKED_LENGTHS = (37, 5, 22)
_SHORT_DOCUMENT = 16
_USUAL_TOKENS = 2048  # enough for the compiler to choose the kernels that suit real micro-batches


def random_packs(lengths: Sequence[int], vocab_size: int) -> Packs:
    """One micro-batch, in which every token that can be a target is one."""
    sizes = np.array(lengths, np.int64)
    ids = np.random.default_rng(0).integers(0, vocab_size, sizes.sum(), np.int32)
    labels = ids.copy()
    labels[offsets_of(sizes)[:-1]] = IGNORE
    return Packs.of(ids, labels, sizes)


def random_branches(prefix: int, branch: int, count: int, vocab_size: int) -> Packs:
    """The same, with `count` documents that have their first `prefix` tokens in common, and then `branch` more."""
    packs = random_packs([prefix + branch] * count, vocab_size)
    for column in (packs.ids, packs.labels):
        documents = column.reshape(count, -1)
        documents[:, :prefix] = documents[0, :prefix]
    return packs


def fullest_step(settings: StepSettings, ranks: int, vocab_size: int = 2) -> list[Packs]:
    """A rank's micro-batches when all are as large as they can be. If the data has images, they are full of them."""
    tokens = settings.packs_per_rank(ranks) * settings.seq_len
    size = min(tokens, settings.micro_batch_tokens)
    whole, rest = divmod(size, settings.seq_len)
    packs = random_packs([settings.seq_len] * whole + [rest] * bool(rest), vocab_size)
    if not settings.images:
        return [packs] * math.ceil(tokens / size)
    image, token, documents = settings.images.samples[0], settings.images.token, []
    for ids in np.split(np.where(packs.ids == token, 0, packs.ids), packs.offsets[1:-1]):
        count = (len(ids) - 1) // (image.tokens + 1)
        filled = [part for at in range(count) for part in (ids[at : at + 1], image)]
        documents.append([*filled, ids[count * (image.tokens + 1) :]])
    return [made_up(documents, token)] * math.ceil(tokens / size)


def crowded_micro_batches(tokens: int, seq_len: int, sharing: bool, vocab_size: int) -> list[Packs]:
    """The micro-batches of this size on which attention takes the most memory.

    One has very short documents. The other is the largest single call that kernel_calls.py allows: all the tokens, in
    the most segments. With `sharing` those are branches of one prefix, so that the call has the most keys too.
    """
    short = min(_SHORT_DOCUMENT, seq_len)
    prefix_copies = MOST_KEYS_PER_TOKEN - 1 if sharing else 0
    branch = max(min(math.ceil(tokens / MOST_SEGMENTS), seq_len // (1 + prefix_copies)), 1)
    prefix = prefix_copies * branch
    return [
        random_packs([short] * (tokens // short), vocab_size),
        random_branches(prefix, branch, max((tokens - prefix) // branch, 1), vocab_size),
    ]


def warm_up(step: TrainStep, trial: bool) -> None:
    """It changes no weight. With `trial`, it runs out of GPU memory if any step of full packs would."""
    try_and_compile(step, trial)
    if step.compiler:
        lengths = [min(length, step.settings.seq_len) for length in _CHECKED_LENGTHS]
        _check_compiled(step, random_packs(lengths, _text_ids(step)))
        step.compiler.recompiled()


def try_and_compile(step: TrainStep, trial: bool) -> None:
    """Run the trial's micro-batches. Without a trial, run one that makes the compiler do its work."""
    settings = step.settings
    vocab_size = _text_ids(step)
    if trial:
        # The second micro-batch runs beside the first one's gradients, and both beside the optimizer's state.
        pending = (each for each in step.packed.parameters() if each.requires_grad and each not in step.optimizer.state)
        moments = list(map(step.optimizer.new_state, pending))
        fullest = fullest_step(settings, step.layout.ranks, vocab_size)[:2]
        crowded = crowded_micro_batches(len(fullest[0].ids), settings.seq_len, step.sharing, vocab_size)
        if regrouped(step.packed):
            # A scan pads each document to whole chunks. Such short ones would take many times what real data does.
            crowded = []
        if len(fullest) > 1:
            _try(step, [*fullest, *crowded])
        else:
            for packs in [*fullest, *crowded]:
                _try(step, [packs])
        del moments
    elif step.compiler:
        _try(step, [random_packs([min(settings.seq_len, _USUAL_TOKENS)], vocab_size)])


def _text_ids(step: TrainStep) -> int:
    """How many ids made-up text may draw from, so that it has no image's placeholder."""
    vocab_size: int = step.packed.model.config.get_text_config().vocab_size
    images = step.settings.images
    return min(vocab_size, images.token or vocab_size) if images else vocab_size


def _try(step: TrainStep, micro_batches: Sequence[Packs]) -> tuple[float, float]:
    result = step.backward(RankStep.made_up(micro_batches), list, stand_in_for(step.objective))
    step.zero_grad()
    return result.loss or 0.0, result.grad_norm


def _check_compiled(step: TrainStep, packs: Packs) -> None:
    """Both figures come from collectives, so all ranks reach the same verdict."""
    compiler = step.compiler
    assert compiler
    compiled = _try(step, [packs])
    compiler.enabled = False
    eager = _try(step, [packs])
    compiler.enabled = True
    pairs = zip(compiled, eager, _TOLERANCES[step.dtype], strict=True)
    if _drew_random_numbers(step.device) or all(math.isclose(a, b, rel_tol=most) for a, b, most in pairs):
        return
    message = (
        "the compiled step gives a loss and a gradient norm of {:.4g} and {:.4g}, and the eager one {:.4g} and {:.4g}"
    )
    compiler.enabled, compiler.failure = False, message.format(*compiled, *eager)
    if not compiler.may_run_eager:
        raise PackingError(f"train.compile=true, but {compiler.failure}.")
    step.log(f"Warning: {compiler.failure}, so the step runs eagerly.")


def _drew_random_numbers(device: torch.device) -> bool:
    """Since the step seeded them. The compiler draws others for dropout, so then the two steps cannot be compared."""
    after = random_states(device)
    torch.manual_seed(torch.initial_seed())
    return not all(map(torch.equal, after, random_states(device)))
