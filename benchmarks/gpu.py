"""python -m benchmarks.gpu [CASE ...] [--toy] [--out FILE]

The training step on one GPU: measured beside planned, and beside padded batches and transformers' own packed path.
It needs torch, transformers, numpy, pyarrow and xxhash, and neither Ray nor a network; peft and torchao each add a
row. Every contender has the same random float32 weights, computes in bfloat16, clips the gradient and takes a fused
AdamW step, on the same documents. The learning rate is 0, so all must find the same loss.
"""

import argparse
import gc
import importlib.util
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.lengths import PROMPT_SHARE, draw_lengths
from benchmarks.shapes import TOY, shape
from packing.core.tokens import IGNORE
from packing.core.tokens import Packs
from packing.core.ragged import offsets_of
from packing.core.ragged import ranges
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.engine import Engine
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.settings import EngineSettings, describe_choices
from packing.engine.warm_up import warm_up
from packing.model.devices import autocast
from packing.model.devices import capability
from packing.model.devices import compute_dtype
from packing.model.packed import router_coefficient
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import GPUS, USABLE_MEMORY
from packing.planner.process import planner
from packing.planner.tuning import gpu_of_the_ranks
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import assign_micro_batches
from packing.stream.batching.steps import RankStep
from packing.stream.pack.packers import lay_out

_LAST_START_S = 390  # so that the whole ends within 8 minutes
_EAGER = {"compile": False, "activation_checkpointing": False, "forward_tokens": None}


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    seq_len: int
    packs: int  # in a step
    ours: dict  # each contender's settings
    peers: bool = False
    changes: dict = field(default_factory=dict)
    adapter: Adapter | None = None


_BOTH = {"auto": {}, "eager": _EAGER}
_MORE = {"selective": {"activation_checkpointing": "selective", "forward_tokens": 32768}, "float8": {"float8": True}}
_RECOMPUTING = {"activation_checkpointing": True}
_ANSWERS = 8  # to each prompt, in the case "shared"
CASES = {  # the most informative first, since the time may run out
    "lora": Case("Llama-3-8B", "text", 4096, 4, _BOTH | {"eager": _EAGER | _RECOMPUTING}, adapter=Adapter()),
    "mixture": Case("Qwen3-30B-A3B", "text", 4096, 4, _BOTH, changes={"num_hidden_layers": 3}),
    "shared": Case("Llama-3.2-1B", "answers", 8192, 8, {"auto": {"share_prefixes": True}, "unshared": {}}),
    "chats": Case("Llama-3.2-1B", "chats", 8192, 4, _BOTH, peers=True),
    "text": Case("Llama-3.2-1B", "text", 8192, 4, _BOTH | _MORE, peers=True),
    "small": Case("SmolLM2-135M", "text", 2048, 8, _BOTH),
}


def answers_to_a_prompt(seq_len, vocab_size, rng):
    """One pack: a prompt, followed by each of its answers in turn. The prompt is three quarters of a document."""
    length = seq_len // _ANSWERS
    prompt = 3 * length // 4
    ids = rng.integers(0, vocab_size, (_ANSWERS, length), np.int32)
    ids[:, :prompt] = ids[0, :prompt]
    labels = np.where(np.arange(length) < prompt, IGNORE, ids)
    return Packs.of(ids.flatten(), labels.flatten(), np.full(_ANSWERS, length))


def make_steps(kind, steps, packs_per_step, seq_len, vocab_size):
    """Lists of packs, drawn from a block of a realistic size."""
    rng = np.random.default_rng(0)
    if kind == "answers":
        return [[answers_to_a_prompt(seq_len, vocab_size, rng) for _ in range(packs_per_step)] for _ in range(steps)]
    layout = lay_out(draw_lengths(kind, 7000 if kind == "chats" else 400), seq_len, "best_fit")
    layout = layout.reorder(rng.permutation(len(layout))[: steps * packs_per_step])
    lengths = layout.length
    ids = rng.integers(0, vocab_size, lengths.sum(), np.int32)
    labels = ids.copy()
    labels[ranges(offsets_of(lengths)[:-1], np.maximum(lengths * PROMPT_SHARE[kind], 1).astype(np.int64))] = IGNORE
    packs = Packs.of(ids, labels, lengths, layout.bounds)
    each = [packs.slice(i, i + 1) for i in range(len(packs))]
    return [each[i : i + packs_per_step] for i in range(0, len(each), packs_per_step)]


def micro_batches(config, settings, step):
    """As the feeder would make them for one rank."""
    packs = Packs.join(step)
    batching = settings.batching(settings.wants_sharing, routed=bool(router_coefficient(config)))
    assignment = assign_micro_batches(packs, 1, Cost.of_model(config), batching)
    units = replace(packs, bounds=assignment.bounds)
    return [units.take(np.array(chosen)) for chosen in assignment.units[0]]


def plan_steps(blueprint, asked, gpu, dtype, steps):
    """In the planner's process: the settings, and the peak and median speed that it expects of these steps."""
    from packing.planner.search import Search
    from packing.planner.tracer import Tracer

    tracer = Tracer(blueprint, asked, gpu, dtype)
    settings = Search(tracer, asked, USABLE_MEMORY * gpu.memory).fastest(1).settings
    timelines = [tracer.trace(settings, 1, micro_batches(blueprint.source, settings, step)) for step in steps]
    estimates = list(map(tracer.estimate, timelines))
    speeds = [_tokens(step) / each.step_s for step, each in zip(steps, estimates, strict=True)]
    peak = max(each.peak_memory for each in estimates)
    return settings, {"planned_tokens_per_s": statistics.median(speeds), "planned_gb": peak / 1e9}


def _plan(*arguments):
    with planner() as call:
        return call("benchmarks.gpu:plan_steps", *arguments)


def make_engine(blueprint, settings, device):
    """The product's own engine, on seeded random weights."""
    torch.manual_seed(0)
    dtype, layout = compute_dtype("auto", device), ParallelLayout.of(settings, device)
    packed = assemble(blueprint.skeleton(str(device)), settings, layout, dtype, capability(device)).to(device)
    return Engine.start(settings, packed, layout, device, dtype)


def ours(blueprint, planning, device, steps):
    settings, planned = planning.result()
    engine = make_engine(blueprint, settings, device)
    objective = NextToken()
    warm_up(engine, objective, trial=True)

    def train(work):
        result = engine.forward_backward(work, objective)
        engine.optim_step(0.0)
        return result

    works = [RankStep.made_up(micro_batches(blueprint.source, settings, step)) for step in steps]
    measured = measure([partial(lambda work: train(work).loss, work) for work in works], steps, device)
    notes = f"{describe_choices(settings.choices())}; {engine.checked.prepared.backend.name}"
    if settings.wants_sharing:
        notes += f"; computes {train(works[0]).computed_tokens:,} of {_tokens(steps[0]):,} tokens"
    if engine.compiler:
        notes += f"; {engine.compiler.graphs} graphs; recompiled: {engine.compiler.recompiled()}"
    return measured | planned | {"notes": notes}


def _tokens(step):
    return sum(len(pack.ids) for pack in step)


def _documents(pack):
    ids, labels = (np.split(each, pack.offsets[1:-1]) for each in (pack.ids, pack.labels))
    return [{"input_ids": a.tolist(), "labels": b.tolist()} for a, b in zip(ids, labels, strict=True)]


def padded(pack):
    """Two batches, each padded to its longest: with the padding, each is about as large as the pack."""
    documents, batches = _documents(pack), []
    np.random.default_rng(0).shuffle(documents)  # the packer sorted them
    for half in filter(None, (documents[::2], documents[1::2])):
        ids, labels = ([torch.tensor(each[key]) for each in half] for key in ("input_ids", "labels"))
        mask = pad_sequence([torch.ones_like(each) for each in ids], True)
        batches.append(
            {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORE), "attention_mask": mask}
        )
    return batches


def flattened(pack, flash=False):
    return [transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash)(_documents(pack))]


def peer(blueprint, implementation, collate, device, steps):
    """Plain transformers. Collating is not timed."""
    torch.manual_seed(0)
    model, dtype = blueprint.skeleton(str(device)).train(), compute_dtype("auto", device)
    model.set_attn_implementation(implementation)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def take(batches, targets):
        total = 0
        for batch in batches:
            with autocast(device, dtype):
                loss = model(**batch, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    def collated(step):
        batches = [batch for pack in step for batch in collate(pack)]
        moved = [{key: each.to(device) if torch.is_tensor(each) else each for key, each in b.items()} for b in batches]
        return partial(take, moved, sum(int(pack.segment_targets.sum()) for pack in step))

    return measure([collated(step) for step in steps], steps, device)


def _peers(case, device):
    if device.type == "cuda" and transformers.utils.is_flash_attn_2_available():
        paths = {"flash_attention_2": partial(flattened, flash=True)}
    else:
        paths = dict.fromkeys(["sdpa", "flex_attention"] if device.type == "cuda" else ["sdpa"], flattened)
    found = {f"transformers, {name}": (name, collate) for name, collate in paths.items()}
    return (found | ({"padded": ("sdpa", padded)} if case.data == "chats" else {})) if case.peers else {}


def measure(takes, steps, device):
    """The first step warms up. The speed is the median of the others'."""
    module, speeds, losses = torch.get_device_module(device), [], []
    takes[0]()
    if device.type == "cuda":
        module.reset_peak_memory_stats()
    for take, step in zip(takes[1:], steps[1:], strict=True):
        module.synchronize()
        began = time.perf_counter()
        losses.append(take())
        module.synchronize()
        speeds.append(_tokens(step) / (time.perf_counter() - began))
    found = {"tokens_per_s": statistics.median(speeds), "loss": statistics.mean(losses)}
    if device.type == "cuda":
        found |= {"peak_gb": module.max_memory_allocated() / 1e9, "reserved_gb": module.max_memory_reserved() / 1e9}
    return found


def _toy_sizes(case):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
    return TOY | (experts if case.model == "Qwen3-30B-A3B" else {})


def contenders(names, device, toy, pool):
    """Each as a function that measures it. All the plans start at once, on the host's cores."""
    gpu, found = (gpu_of_the_ranks(device) or [GPUS["H100"]])[0], {}
    dtype = str(compute_dtype("auto", device)).removeprefix("torch.")
    for name in names:
        case = CASES[name]
        seq_len = 1024 if toy else case.seq_len
        config = shape(case.model, **case.changes | (_toy_sizes(case) if toy else {}))
        blueprint = Blueprint(config, adapter=case.adapter)
        steps = make_steps(case.data, 2 if toy else 6, case.packs, seq_len, config.vocab_size)
        for label, changes in case.ours.items():
            needs = "peft" if case.adapter else "torchao" if changes.get("float8") else "torch"
            if not importlib.util.find_spec(needs):
                print(f"{name}, {label}: left out, since {needs} is not installed", flush=True)
                continue
            asked = EngineSettings(
                seq_len, case.packs, **changes | ({"compile": False} if device.type == "cpu" else {})
            )
            planning = pool.submit(_plan, blueprint, asked, gpu, dtype, steps[1:])
            found[name, label] = partial(ours, blueprint, planning, device, steps)
        for label, (implementation, collate) in _peers(case, device).items():
            found[name, label] = partial(peer, blueprint, implementation, collate, device, steps)
    return found


def benchmark(names, device, toy, out):
    """`out` is written again after each result, so a command that is cut off loses only the one under way."""
    began, results = time.monotonic(), {name: {} for name in names}
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for (name, label), run in contenders(names, device, toy, pool).items():
            try:
                late = time.monotonic() - began > _LAST_START_S
                results[name][label] = {"notes": "left out, for lack of time"} if late else run()
            except Exception as error:  # which should not cost the other figures
                results[name][label] = {"failed": True, "notes": f"FAILED: {error!r:.400}"}
            print(f"{time.monotonic() - began:4.0f} s  {name}, {label}: {results[name][label]}", flush=True)
            out.write_text(json.dumps(results | {"machine": machine}, indent=2) + "\n")
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        pool.shutdown(cancel_futures=True)  # the plans of what was left out
    return results


def show(results):
    columns = ("tokens_per_s", "planned_tokens_per_s", "peak_gb", "planned_gb", "reserved_gb", "loss")
    print(f"\n{'measured, unless planned':40}", *(f"{each:>20}" for each in columns))
    for name, rows in results.items():
        for label, row in rows.items():
            cells = (
                f"{row[each]:20,.{0 if 'tokens' in each else 3}f}" if each in row else " " * 20 for each in columns
            )
            print(f"{f'{name}, {label}':40}", *cells, row.get("notes", "") if "loss" not in row else "")


def main():
    parser = argparse.ArgumentParser(description="Benchmark the training step on one GPU.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--toy", action="store_true", help="tiny models and short packs, for a CPU or the stand-in GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    if not (torch.cuda.is_available() or options.toy):
        parser.error("torch sees no GPU. With --toy, it runs on the CPU.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        results = benchmark(options.cases or list(CASES), device, options.toy, options.out)
        dist.destroy_process_group()
    show(results)
    if any(row.get("failed") for name in results for label, row in results[name].items() if label in CASES[name].ours):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
