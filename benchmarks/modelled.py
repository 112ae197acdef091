"""Modelled GPU speeds. Every contender is traced at the same rates, and with torch's own attention kernel.

Each pack is one document of the full length, in which every token is a target.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from benchmarks.common import fresh, spread
from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step
from packing.engine.settings import SPLITS, EngineSettings, describe_choices
from packing.model.heads.cross_entropy import LogProbs
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import GPUS, USABLE_MEMORY
from packing.planner.search import Search
from packing.planner.tracer import Tracer

# The model, GPUs, tokens in a pack and packs in a step; and the eager contender's sharding and recomputation.
WORK = {
    "8B": ("Llama-3-8B", 8, 8192, 32, ("fsdp", True)),
    "8B LoRA": ("Llama-3-8B", 1, 4096, 8, ("ddp", True)),
    "30B mixture at 4,096": ("Qwen3-30B-A3B", 8, 4096, 32, ("fsdp", True)),
    "30B mixture at 8,192": ("Qwen3-30B-A3B", 8, 8192, 32, ("fsdp", True)),
    "135M": ("SmolLM2-135M", 1, 2048, 8, ("ddp", False)),
    "70B": ("Llama-3-70B", 64, 8192, 256, None),
    "8B at 131,072": ("Llama-3-8B", 8, 131072, 8, None),
}

# torchtitan's docs/performance.md. Its H100s have slower memory and a limit of 500 W. It puts their peak between
# the NVL's and the SXM's, so the middle is taken.
_CAPPED = replace(GPUS["H100"], peak=(835e12 + 989e12) / 2, bandwidth=2.4e12)
_A100 = GPUS["A100"]
# The model, GPU, count, tokens in a pack and in a pass, recomputation, compilation; measured tokens/s and GiB.
PUBLISHED = {
    "8B, 8 H100": ("Llama-3-8B", _CAPPED, 8, 8192, 16384, "selective", False, 5762, 82.4),
    "8B, 8 H100, compiled": ("Llama-3-8B", _CAPPED, 8, 8192, 16384, "selective", True, 6667, 77.0),
    "8B, 128 H100, compiled": ("Llama-3-8B", _CAPPED, 128, 8192, 16384, "selective", True, 6514, 62.0),
    "8B, 64 A100": ("Llama-3-8B", _A100, 64, 8192, 8192, "selective", False, 2973, None),
    "70B, 64 A100": ("Llama-3-70B", _A100, 64, 8192, 8192, True, False, 331, None),
    "13B, 64 A100": ("Llama-2-13B", _A100, 64, 4096, 8192, False, False, 2162, None),
}


def _figures(tracer, settings, ranks):
    step = fullest_step(settings, ranks)
    estimate = tracer.estimate(tracer.trace(settings, ranks, step))
    assert not tracer.notices, tracer.notices
    tokens = sum(len(each.ids) for each in step) / settings.sequence_parallel
    return {"modelled_tokens_per_s": tokens / estimate.step_s, "peak_gb": estimate.peak_memory / 1e9, **estimate.counts}


def _as_peft_leaves_it(packed):
    for module in packed.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = True


def _as_trl_computes_the_loss(packed):
    """TRL 1.20 reads each tile of logits once in a fused kernel. Backward makes the tile again, and rewrites it."""
    head = packed.model.get_output_embeddings()

    @torch.no_grad()
    def make_logits(_module, _args, hidden):
        for rows in hidden[0].split(4096):
            F.linear(rows, head.weight).amax(-1)

    packed.model.get_decoder().norm.register_forward_hook(make_logits)


class _TrlLoss(NextToken):
    @property
    def head(self):
        return LogProbs(fused_gradient=lambda logits, *_: (logits[None, :, 0].float(), logits.neg_()))


def _with_all_logits_at_once(packed):
    """As torchtitan's loss has them."""
    packed.logit_map = None


def contenders(name):
    model, ranks, seq_len, packs, eager = WORK[name]
    blueprint, gpu = Blueprint(shape(model), adapter=Adapter() if "LoRA" in name else None), GPUS["H100"]
    asked = EngineSettings(seq_len, packs, attention="torch_varlen", may_split=SPLITS)
    tracer = Tracer(blueprint, asked, gpu)
    choice = Search(tracer, asked, USABLE_MEMORY * gpu.memory).fastest(ranks)
    found = {"auto": _figures(tracer, choice.settings, ranks)}
    if eager:
        plain = asked.updated(sharding=eager[0], activation_checkpointing=eager[1]).untuned()
        found["eager"] = _figures(Tracer(blueprint, asked, gpu, adapt=_as_peft_leaves_it), plain, ranks)
    if name == "8B":  # TRL's batch of 8 rows takes all of a rank's packs in one pass
        trl = Tracer(blueprint, asked, gpu, adapt=_as_trl_computes_the_loss, objective=_TrlLoss())
        found["TRL"] = _figures(trl, plain.updated(forward_tokens=8 * seq_len), ranks)
        found["auto, float8"] = _figures(tracer, choice.settings.updated(float8=True), ranks)
    return {"figures": found, "settings": describe_choices(choice.settings.choices())}


def against_measurement(name):
    model, gpu, ranks, seq_len, tokens, recompute, compiled, speed, gib = PUBLISHED[name]
    settings = EngineSettings(seq_len, ranks * tokens // seq_len, attention="torch_varlen", sharding="fsdp")
    # torchtitan's selective recomputation keeps every second product, as ours does with no planner.
    settings = settings.updated(forward_tokens=tokens, activation_checkpointing=recompute, compile=compiled)
    tracer = Tracer(Blueprint(shape(model)), settings, gpu, adapt=_with_all_logits_at_once)
    found = _figures(tracer, settings, ranks)
    modelled, memory = found["modelled_tokens_per_s"], found["peak_gb"] * 1e9 / 2**30
    errors = {"speed_error": modelled / speed - 1} | ({"memory_error": memory / gib - 1} if gib else {})
    return {"modelled_tokens_per_s": modelled, "modelled_gib": memory, **errors}


def _once(figures):
    """A trace gives the same every time."""
    return {key: spread([value]) for key, value in figures.items()}


def modelled(_runs, _scratch):
    results = {}
    for name in WORK:
        found = fresh(contenders, name)
        print(f"  {name}: {found['settings']}", flush=True)
        results |= {f"{name}: {contender}": _once(figures) for contender, figures in found["figures"].items()}
    return results


def published(_runs, _scratch):
    return {name: _once(fresh(against_measurement, name)) for name in PUBLISHED}
