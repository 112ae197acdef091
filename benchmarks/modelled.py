"""Modelled GPU speeds. Every contender is traced at the same rates, and with flash-attn 4.

Each pack is one document of the full length, in which every token is a target.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from benchmarks.common import in_new_process, summarize
from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step
from packing.engine.settings import SPLITS, EngineSettings, describe_choices
from packing.model.heads.cross_entropy import LogProbs
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import GPUS, Gpu, usable_memory
from packing.planner.search import Search
from packing.planner.tracer import Tracer


@dataclass(frozen=True)
class Workload:
    """A job on H100s."""

    model: str  # a name in shapes.py
    gpus: int
    seq_len: int
    packs_per_step: int
    eager: dict | None = None  # the settings of the eager contender, if there is one
    adapter: Adapter | None = None


_FSDP_RECOMPUTING = {"sharding": "fsdp", "activation_checkpointing": True}
_DDP_RECOMPUTING = {"sharding": "ddp", "activation_checkpointing": True}
_DDP = {"sharding": "ddp", "activation_checkpointing": False}
WORKLOADS = {
    "8B": Workload("Llama-3-8B", gpus=8, seq_len=8192, packs_per_step=32, eager=_FSDP_RECOMPUTING),
    "8B LoRA": Workload(
        "Llama-3-8B", gpus=1, seq_len=4096, packs_per_step=8, eager=_DDP_RECOMPUTING, adapter=Adapter()
    ),
    "30B mixture at 4,096": Workload("Qwen3-30B-A3B", gpus=8, seq_len=4096, packs_per_step=32, eager=_FSDP_RECOMPUTING),
    "30B mixture, 16 times the batch": Workload("Qwen3-30B-A3B", gpus=8, seq_len=4096, packs_per_step=512),
    "135M": Workload("SmolLM2-135M", gpus=1, seq_len=2048, packs_per_step=8, eager=_DDP),
    "70B": Workload("Llama-3-70B", gpus=64, seq_len=8192, packs_per_step=256),
    "8B at 131,072": Workload("Llama-3-8B", gpus=8, seq_len=131072, packs_per_step=8),
}


@dataclass(frozen=True)
class PublishedRun:
    """A measurement from torchtitan's docs/performance.md."""

    model: str
    gpu: Gpu
    gpus: int
    seq_len: int
    forward_tokens: int
    activation_checkpointing: bool | str
    compiled: bool
    tokens_per_s: float  # of each GPU
    peak_gib: float | None


# torchtitan's H100s have slower memory and a limit of 500 W. It puts their peak between the NVL's and the SXM's, so
# the middle is taken.
_CAPPED_H100 = replace(GPUS["H100"], peak=(835e12 + 989e12) / 2, bandwidth=2.4e12)
_A100 = GPUS["A100"]
PUBLISHED = {
    "8B, 8 H100": PublishedRun("Llama-3-8B", _CAPPED_H100, 8, 8192, 16384, "selective", False, 5762, 82.4),
    "8B, 8 H100, compiled": PublishedRun("Llama-3-8B", _CAPPED_H100, 8, 8192, 16384, "selective", True, 6667, 77.0),
    "8B, 128 H100, compiled": PublishedRun("Llama-3-8B", _CAPPED_H100, 128, 8192, 16384, "selective", True, 6514, 62.0),
    "8B, 64 A100": PublishedRun("Llama-3-8B", _A100, 64, 8192, 8192, "selective", False, 2973, None),
    "70B, 64 A100": PublishedRun("Llama-3-70B", _A100, 64, 8192, 8192, True, False, 331, None),
    "13B, 64 A100": PublishedRun("Llama-2-13B", _A100, 64, 4096, 8192, False, False, 2162, None),
}


def _model_a_step(tracer, settings, ranks):
    """Return one GPU's modelled speed and peak memory, and the trace's counts."""
    micro_batches = fullest_step(settings, ranks)
    estimate = tracer.estimate(tracer.trace(settings, ranks, micro_batches))
    assert not tracer.notices, tracer.notices
    tokens = sum(len(packs.ids) for packs in micro_batches) / settings.sequence_parallel
    return {"modelled_tokens_per_s": tokens / estimate.step_s, "peak_gb": estimate.peak_memory / 1e9, **estimate.counts}


def _cast_inputs_as_peft_does(packed):
    """Turn on again peft's cast of each adapter's input, which the product turns off."""
    for module in packed.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = True


def _make_logits_twice_as_trl_does(packed):
    """Add a pass over the logits. TRL 1.20 reads each tile once in a fused kernel, and makes it again in backward."""
    output_layer = packed.model.get_output_embeddings()

    @torch.no_grad()
    def make_logits(_module, _args, hidden):
        for rows in hidden[0].split(4096):
            F.linear(rows, output_layer.weight).amax(-1)

    packed.model.get_decoder().norm.register_forward_hook(make_logits)


def _rewrite_logits_in_place(logits, *_):
    """Stand in for TRL's backward kernel, which costs one read and one write of the logits."""
    return logits[None, :, 0].float(), logits.neg_()


class _TrlLoss(NextToken):
    @property
    def head(self):
        return LogProbs(fused_gradient=_rewrite_logits_in_place)


def _make_all_logits_at_once(packed):
    """Turn off the chunked loss, which torchtitan's figures were measured without."""
    packed.logit_map = None


def model_workload(name):
    """Return the figures of each contender on one workload, and the settings that `auto` chose."""
    workload = WORKLOADS[name]
    ranks = workload.gpus
    gpu = GPUS["H100"]
    blueprint = Blueprint(shape(workload.model), adapter=workload.adapter)
    asked = EngineSettings(workload.seq_len, workload.packs_per_step, attention="flash4", may_split=SPLITS)
    tracer = Tracer(blueprint, asked, gpu)
    chosen = Search(tracer, asked, usable_memory(gpu.memory, ranks)).fastest(ranks).settings

    figures = {"auto": _model_a_step(tracer, chosen, ranks)}
    if workload.eager:
        eager = asked.updated(**workload.eager).untuned()
        eager_tracer = Tracer(blueprint, asked, gpu, adapt=_cast_inputs_as_peft_does)
        figures["eager"] = _model_a_step(eager_tracer, eager, ranks)
    if name == "8B":
        trl_tracer = Tracer(blueprint, asked, gpu, adapt=_make_logits_twice_as_trl_does, objective=_TrlLoss())
        # TRL's batch of 8 rows takes all of a rank's packs in one pass.
        figures["TRL"] = _model_a_step(trl_tracer, eager.updated(forward_tokens=8 * workload.seq_len), ranks)
        figures["auto, float8"] = _model_a_step(tracer, chosen.updated(float8=True), ranks)
    return {"figures": figures, "settings": describe_choices(chosen.choices())}


def model_published_run(name):
    """Return the modelled figures of a published run, and their relative errors."""
    run = PUBLISHED[name]
    settings = EngineSettings(
        seq_len=run.seq_len,
        packs_per_step=run.gpus * run.forward_tokens // run.seq_len,
        attention="torch_varlen",
        sharding="fsdp",
        forward_tokens=run.forward_tokens,
        # torchtitan's "selective" saves the output of every other matmul, as ours does with no planner.
        activation_checkpointing=run.activation_checkpointing,
        compile=run.compiled,
    )
    tracer = Tracer(Blueprint(shape(run.model)), settings, run.gpu, adapt=_make_all_logits_at_once)
    step = _model_a_step(tracer, settings, run.gpus)
    speed = step["modelled_tokens_per_s"]
    peak_gib = step["peak_gb"] * 1e9 / 2**30
    figures = {"modelled_tokens_per_s": speed, "modelled_gib": peak_gib, "speed_error": speed / run.tokens_per_s - 1}
    if run.peak_gib:
        figures["memory_error"] = peak_gib / run.peak_gib - 1
    return figures


# A trace gives the same figures every time, so these two cases run once.
def modelled(_runs, _scratch):
    results = {}
    for name in WORKLOADS:
        result = in_new_process(model_workload, name)
        print(f"  {name}: {result['settings']}", flush=True)
        for contender, figures in result["figures"].items():
            results[f"{name}: {contender}"] = summarize([figures])
    return results


def published(_runs, _scratch):
    return {name: summarize([in_new_process(model_published_run, name)]) for name in PUBLISHED}
