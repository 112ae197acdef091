"""The fastest way in which transformers generates exactly with a model, found by trying.

Some families count the padding as positions, some keep a state outside their cache, and a few have a cache that is
wrong even for one prompt. None of those raises an error, and which they are changes between releases.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from packing.engine.generation.one_batch import BatchGenerator
from packing.engine.generation.sampling import Prompt, Request, Sampling, Way
from packing.model.agreement import first_reason
from packing.model.failures import is_machine_failure
from packing.model.isolation.instruments import logit_difference, ordinary_ids
from packing.model.isolation.regroup import regrouped

_PROMPT_LENGTHS = (9, 5, 3)  # most are padded, so that even the median token would show a fault of padding
_TRIAL = Sampling(max_tokens=4, answers=2, temperature=1.0)
_DRAWS = 2  # in a trained model the odd token magnifies rounding, whereas a fault shows on any prompts
_LENIENCE_FOR_THE_CACHE = 3  # rounding alone must never cost a model its cache


def choose_way(generator: BatchGenerator, dtype: torch.dtype, tolerance: float, agree: bool) -> Way:
    """Return the first way whose logits are those of a plain pass. With `agree`, all ranks call it and decide alike."""
    generator = replace(generator, sampling=_TRIAL, stop_tokens=())
    candidates = _candidates(generator.model)
    for way in candidates:
        limit = tolerance * _LENIENCE_FOR_THE_CACHE if way == candidates[-1] else tolerance
        for draw in range(_DRAWS):
            try:
                is_exact = _difference(generator, way, dtype, draw) <= limit
            except Exception as error:  # a model may raise anything
                if is_machine_failure(error):
                    raise
                is_exact = False
            if not first_reason(not is_exact, agree):
                return way
    return Way(pads=False, shares_prefill=False, uses_cache=False)


def _candidates(model: nn.Module) -> list[Way]:
    """List the ways, fastest first, without those whose faults only prompts longer than the trial's would show."""
    regroupings = regrouped(model).values()
    follows_length = any(regrouping.limit < math.inf for regrouping in regroupings)  # as LongRoPE does
    has_own_attention = any(regrouping.attends and not regrouping.whole for regrouping in regroupings)  # as in chunks
    padding_choices = [False] if follows_length or has_own_attention else [True, False]
    sharing_choices = [False] if follows_length else [True, False]
    return [Way(pads, shares_prefill) for pads in padding_choices for shares_prefill in sharing_choices]


def _difference(generator: BatchGenerator, way: Way, dtype: torch.dtype, draw: int) -> float:
    """Generate in this way, and return how far the logits are from those of a plain pass over each answer."""
    model = generator.model
    rng = np.random.default_rng(draw)
    lengths = _PROMPT_LENGTHS if way.pads else _PROMPT_LENGTHS[:1] * len(_PROMPT_LENGTHS)
    prompts = [Prompt(rng.choice(ordinary_ids(model), length).tolist()) for length in lengths]
    requests = [Request(prompt, answer) for prompt in range(len(prompts)) for answer in range(_TRIAL.answers)]

    logits_of_passes: list[Tensor] = []
    with model.register_forward_hook(lambda _model, _args, output: logits_of_passes.append(output.logits[:, -1])):
        answers = generator(requests, prompts, way)
    logits = torch.stack(logits_of_passes[-_TRIAL.max_tokens :], dim=1).float()  # [rows, new tokens, vocabulary]

    last_answers = range(_TRIAL.answers - 1, len(requests), _TRIAL.answers)
    expected = []
    for prompt, row in zip(prompts, last_answers, strict=True):
        ids = torch.tensor([[*prompt.ids, *answers[row].ids[:-1]]], device=generator.device)
        expected.append(model(input_ids=ids, use_cache=False).logits[0, -_TRIAL.max_tokens :].float())
    return logit_difference(model, dtype, torch.cat([logits[row] for row in last_answers]), torch.cat(expected))
