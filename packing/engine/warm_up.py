"""Before step 1: try the largest micro-batch, compile, and check the compiled step against the eager one."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from packing.core.errors import PackingError
from packing.core.tokens import Packs
from packing.engine.allocator import with_memory_to_spare
from packing.engine.engine import Engine
from packing.engine.layers.compiler import Compiler
from packing.engine.random_packs import crowded_micro_batches, forked_micro_batch, fullest_step, random_packs
from packing.engine.results import StepResult
from packing.model.attention.flash4 import build_non_causal_kernels
from packing.model.devices import random_states
from packing.model.isolation.regroup import regrouped
from packing.objectives.base import Objective
from packing.stream.batching.steps import RankStep

# Relative. In bfloat16 the compiler rounds less often than eager code does.
_LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_GRAD_NORM_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 5e-1}
_CHECKED_LENGTHS = (37, 5, 22)
_USUAL_TOKENS = 2048  # enough for the compiler to choose the kernels that suit real micro-batches


def warm_up(engine: Engine, objective: Objective, trial: bool) -> None:
    """Change no weight. With `trial`, run out of GPU memory now if any step of full packs would."""
    with with_memory_to_spare(engine.device) if trial else nullcontext():
        try_and_compile(engine, objective, trial)
        if engine.compiler:
            agrees = _compare_with_eager(engine, engine.compiler, objective)
            engine.compiler.recompiled()  # only later graphs are news
            if trial and not agrees:  # the steps will run eagerly, which takes more memory
                _run_memory_trial(engine, objective)
    build_non_causal_kernels(stems=engine.sharing, image_blocks=_has_image_blocks(engine))


def try_and_compile(engine: Engine, objective: Objective, trial: bool) -> None:
    """Run the trial's micro-batches. Without a trial, run one that makes the compiler do its work."""
    if trial:
        _run_memory_trial(engine, objective)
    elif engine.compiler:
        length = min(engine.settings.seq_len, _USUAL_TOKENS)
        _try_step(engine, objective, [random_packs([length], _text_vocab_size(engine))])


def _run_memory_trial(engine: Engine, objective: Objective) -> None:
    settings = engine.settings
    vocab_size = _text_vocab_size(engine)
    # Real steps run beside the optimizer's state, which does not exist before the first.
    optimizer = engine.optimizer
    stateless = [
        weight for weight in engine.packed.parameters() if weight.requires_grad and weight not in optimizer.state
    ]
    stand_in_state = [optimizer.new_state(weight) for weight in stateless]

    fullest = fullest_step(settings, engine.layout.ranks, vocab_size)[:2]
    crowded = []
    # A scan pads each document to whole chunks, so there such short ones would take many times what real data does.
    if not regrouped(engine.packed):
        crowded = crowded_micro_batches(len(fullest[0].ids), settings.seq_len, engine.sharing, vocab_size)
    elif engine.sharing:
        crowded = [forked_micro_batch(len(fullest[0].ids), settings.seq_len, vocab_size)]
    if len(fullest) > 1:
        _try_step(engine, objective, [*fullest, *crowded])  # the later micro-batches run beside the first's gradients
    else:
        for packs in [*fullest, *crowded]:
            _try_step(engine, objective, [packs])
    del stand_in_state


def _has_image_blocks(engine: Engine) -> bool:
    """Return whether the data has images whose tokens see each other both ways."""
    layer_settings = [getattr(module, "packing_setting", None) for module in engine.model.modules()]
    return bool(engine.settings.images) and any(setting and setting.both_ways for setting in layer_settings)


def _text_vocab_size(engine: Engine) -> int:
    """Return how many ids random text may draw from, so that it has no image placeholder."""
    vocab_size: int = engine.model.config.get_text_config().vocab_size
    if engine.teacher:
        vocab_size = min(vocab_size, engine.teacher.vocab_size)
    images = engine.settings.images
    return min(vocab_size, images.token) if images and images.token else vocab_size


def _try_step(engine: Engine, objective: Objective, micro_batches: Sequence[Packs]) -> list[StepResult]:
    """Run the step in each way that the objective may take."""
    results = []
    for way in [objective.for_random_tokens(), *objective.others_for_random_tokens()]:
        results.append(engine.forward_backward(RankStep.made_up(micro_batches), way))
        engine.zero_grad()
    return results


def _compare_with_eager(engine: Engine, compiler: Compiler, objective: Objective) -> bool:
    """Return whether a compiled step agrees with the eager one, and switch the compiler off if not.

    The loss and the gradient's norm come from collectives, so all ranks reach the same verdict.
    """
    lengths = [min(length, engine.settings.seq_len) for length in _CHECKED_LENGTHS]
    packs = random_packs(lengths, _text_vocab_size(engine))
    compiled_results = _try_step(engine, objective, [packs])
    compiler.enabled = False
    eager_results = _try_step(engine, objective, [packs])
    compiler.enabled = True

    differing = [pair for pair in zip(compiled_results, eager_results, strict=True) if not _agree(*pair, engine.dtype)]
    # The compiler draws other random numbers for dropout, so with dropout the two steps cannot be compared.
    if _drew_random_numbers(engine.device) or not differing:
        return True
    compiled, eager = differing[0]
    compiler.enabled = False
    compiler.failure = (
        f"the compiled step gives a loss and a gradient norm of {compiled.loss or 0:.4g} and {compiled.grad_norm:.4g}, "
        f"and the eager one {eager.loss or 0:.4g} and {eager.grad_norm:.4g}"
    )
    if not compiler.may_run_eager:
        raise PackingError(f"train.compile=true, but {compiler.failure}.")
    compiler.log(f"Warning: {compiler.failure}, so the step runs eagerly.")
    return False


def _agree(compiled: StepResult, eager: StepResult, dtype: torch.dtype) -> bool:
    losses_agree = math.isclose(compiled.loss or 0, eager.loss or 0, rel_tol=_LOSS_TOLERANCE[dtype])
    return losses_agree and math.isclose(compiled.grad_norm, eager.grad_norm, rel_tol=_GRAD_NORM_TOLERANCE[dtype])


def _drew_random_numbers(device: torch.device) -> bool:
    """Return whether any generator has moved since the step seeded it."""
    after = random_states(device)
    torch.manual_seed(torch.initial_seed())
    return not all(map(torch.equal, after, random_states(device)))
