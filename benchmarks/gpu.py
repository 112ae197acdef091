"""python -m benchmarks.gpu [CASE ...] [--toy] [--out FILE]

The training step on one GPU: measured beside planned, and beside padded batches and transformers' own packed path.
It needs torch, transformers, numpy, pyarrow and xxhash, and neither Ray nor a network; peft and torchao each add a
row. Every contender has the same random float32 weights, computes in bfloat16, clips the gradient and takes a fused
AdamW step, on the same documents. The learning rate is 0, so all must find the same loss.

Here, a step's data is a list of `Packs`, with one pack in each.
"""

import argparse
import importlib.util
import json
import os
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.kernel_times import kernel_times
from benchmarks.lengths import PROMPT_SHARE, draw_lengths
from benchmarks.one_rank import FreshRanks
from benchmarks.shapes import TOY, shape
from packing.core.ragged import offsets_of, ranges
from packing.core.tokens import IGNORE, Packs
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.settings import EngineSettings, describe_choices
from packing.engine.warm_up import warm_up
from packing.model.devices import autocast, capability, compute_dtype
from packing.model.packed import router_coefficient
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import GPUS, usable_memory
from packing.planner.process import planner
from packing.planner.tuning import gpu_of_the_ranks
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import assign_micro_batches
from packing.stream.batching.steps import RankStep
from packing.stream.pack.packers import lay_out

_LAST_START_S = 390  # no contender starts later, so that the whole ends within 8 minutes
_ANSWERS_PER_PROMPT = 8  # in the case "shared"
_TOY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}


@dataclass(frozen=True)
class Case:
    model: str  # a name in shapes.py
    data: str  # "text", "chats", "answers" or "document"
    seq_len: int
    packs_per_step: int
    ours: dict  # the engine's settings, for each of the product's contenders
    has_peers: bool = False
    model_changes: dict = field(default_factory=dict)
    adapter: Adapter | None = None
    quantized: bool = False


_EAGER = {"compile": False, "activation_checkpointing": False, "forward_tokens": None}
_SELECTIVE = {"activation_checkpointing": "selective", "forward_tokens": 32768}
_AUTO_AND_EAGER = {"auto": {}, "eager": _EAGER}
# The most informative come first, since the time may run out.
CASES = {
    "lora": Case(
        "Llama-3-8B",
        "text",
        seq_len=4096,
        packs_per_step=4,
        ours={"auto": {}, "eager": _EAGER | {"activation_checkpointing": True}},
        adapter=Adapter(),
    ),
    "mixture": Case(
        "Qwen3-30B-A3B",
        "text",
        seq_len=4096,
        packs_per_step=4,
        ours=_AUTO_AND_EAGER,
        model_changes={"num_hidden_layers": 3},
    ),
    "shared": Case(
        "Llama-3.2-1B",
        "answers",
        seq_len=8192,
        packs_per_step=8,
        ours={"auto": {"share_prefixes": True}, "unshared": {}},
    ),
    "chats": Case("Llama-3.2-1B", "chats", seq_len=8192, packs_per_step=4, ours=_AUTO_AND_EAGER, has_peers=True),
    "text": Case(
        "Llama-3.2-1B",
        "text",
        seq_len=8192,
        packs_per_step=4,
        ours=_AUTO_AND_EAGER | {"selective": _SELECTIVE, "float8": {"float8": True}},
        has_peers=True,
    ),
    "small": Case("SmolLM2-135M", "text", seq_len=2048, packs_per_step=8, ours=_AUTO_AND_EAGER),
    "dense": Case(
        "Llama-3-8B",
        "text",
        seq_len=8192,
        packs_per_step=4,
        ours={"auto": {}, "fsdp": {"sharding": "fsdp"}, "float8": {"float8": True}},
        model_changes={"num_hidden_layers": 8},
    ),
    "qlora": Case(
        "Qwen3-8B", "text", seq_len=4096, packs_per_step=4, ours={"auto": {}}, adapter=Adapter(), quantized=True
    ),
    "long": Case(
        "Llama-3.2-1B",
        "document",
        seq_len=65536,
        packs_per_step=1,
        ours={"recomputed": {"activation_checkpointing": True}, "offloaded": {"offload": True}},
        adapter=Adapter(),
    ),
}


# The data


def answers_to_a_prompt(seq_len, vocab_size, rng):
    """Make one pack of documents that begin with the same prompt. The prompt is three quarters of a document."""
    length = seq_len // _ANSWERS_PER_PROMPT
    prompt_length = 3 * length // 4
    ids = rng.integers(0, vocab_size, (_ANSWERS_PER_PROMPT, length), np.int32)
    ids[:, :prompt_length] = ids[0, :prompt_length]
    labels = np.where(np.arange(length) < prompt_length, IGNORE, ids)
    return Packs.of(ids.flatten(), labels.flatten(), np.full(_ANSWERS_PER_PROMPT, length))


def draw_packs(kind, count, seq_len, vocab_size, rng):
    """Pack a block of a realistic size, draw `count` of its packs, and fill them with random tokens."""
    documents_in_block = 7000 if kind == "chats" else 400
    layout = lay_out(draw_lengths(kind, documents_in_block), seq_len, "best_fit")
    layout = layout.take_packs(rng.permutation(len(layout))[:count])
    lengths = layout.length
    ids = rng.integers(0, vocab_size, lengths.sum(), np.int32)
    prompt_lengths = np.maximum(lengths * PROMPT_SHARE[kind], 1).astype(np.int64)
    labels = ids.copy()
    labels[ranges(offsets_of(lengths)[:-1], prompt_lengths)] = IGNORE
    packs = Packs.of(ids, labels, lengths, layout.bounds)
    return [packs.slice(number, number + 1) for number in range(len(packs))]


def make_steps(kind, steps, packs_per_step, seq_len, vocab_size):
    rng = np.random.default_rng(0)
    count = steps * packs_per_step
    if kind == "answers":
        packs = [answers_to_a_prompt(seq_len, vocab_size, rng) for _ in range(count)]
    elif kind == "document":
        packs = [
            Packs.of(ids, ids, np.array([seq_len])) for ids in rng.integers(0, vocab_size, (count, seq_len), np.int32)
        ]
    else:
        packs = draw_packs(kind, count, seq_len, vocab_size, rng)
    return [packs[start : start + packs_per_step] for start in range(0, len(packs), packs_per_step)]


def count_tokens(step):
    return sum(len(pack.ids) for pack in step)


def measure(step_functions, steps, device):
    """Call each step's function, which returns its loss. The first warms up, and the speed is the others' median."""
    device_module = torch.get_device_module(device)
    step_functions[0]()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    speeds = []
    losses = []
    for take_step, step in zip(step_functions[1:], steps[1:], strict=True):
        device_module.synchronize()
        began = time.perf_counter()
        losses.append(take_step())
        device_module.synchronize()
        speeds.append(count_tokens(step) / (time.perf_counter() - began))
    figures = {"tokens_per_s": statistics.median(speeds), "loss": statistics.mean(losses)}
    if device.type == "cuda":
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        figures["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
        figures["profile"] = kernel_times(step_functions[-1])
    return figures


# The product


def make_micro_batches(config, settings, step):
    """Cut a step into micro-batches, as the feeder would for one rank."""
    packs = Packs.join(step)
    batching = settings.batching(settings.wants_sharing, routed=bool(router_coefficient(config)))
    assignment = assign_micro_batches(packs, ranks=1, cost=Cost.from_model_config(config), batching=batching)
    units = replace(packs, bounds=assignment.bounds)
    return [units.take(np.array(chosen)) for chosen in assignment.units[0]]


def plan_steps(blueprint, asked, gpu, dtype, steps):
    """Choose the settings, and estimate these steps' peak memory and median speed. It runs in the planner's process."""
    from packing.planner.search import Search
    from packing.planner.tracer import Tracer

    tracer = Tracer(blueprint, asked, gpu, dtype)
    settings = Search(tracer, asked, usable_memory(gpu.memory, ranks=1)).fastest(1).settings
    speeds = []
    peaks = []
    for step in steps:
        estimate = tracer.estimate(tracer.trace(settings, 1, make_micro_batches(blueprint.source, settings, step)))
        speeds.append(count_tokens(step) / estimate.step_s)
        peaks.append(estimate.peak_memory)
    return settings, {
        "planned_tokens_per_s": statistics.median(speeds),
        "planned_gb": max(peaks) / 1e9,
        "planned_ms": {part: round(1e3 * seconds, 1) for part, seconds in estimate.seconds.items()},  # the last step's
    }


def _plan_in_planner_process(*arguments):
    with planner() as call:
        return call("benchmarks.gpu:plan_steps", *arguments)


def make_engine(blueprint, settings, device):
    """Start the product's own engine, on seeded random weights."""
    torch.manual_seed(0)
    dtype = compute_dtype("auto", device)
    layout = ParallelLayout.of(settings, device)
    packed = assemble(blueprint.skeleton(str(device)), settings, layout, dtype, capability(device)).to(device)
    return Engine.start(packed, settings, layout, device, dtype)


def measure_ours(device, blueprint, plan, steps):
    """Measure the product's step. `plan` is the result of `plan_steps`."""
    settings, planned = plan
    began = time.perf_counter()
    engine = make_engine(blueprint, settings, device)
    checked = time.perf_counter()
    objective = NextToken()
    warm_up(engine, objective, trial=True)
    start_up = {"check_s": checked - began, "warm_up_s": time.perf_counter() - checked}

    def train(work):
        result = engine.forward_backward(work, objective)
        engine.optim_step(lr=0.0)
        return result

    def take_step(work):
        return train(work).loss

    works = [RankStep.made_up(make_micro_batches(blueprint.source, settings, step)) for step in steps]
    measured = measure([partial(take_step, work) for work in works], steps, device)

    notes = [describe_choices(settings.choices()), engine.checked.prepared.backend.name]
    if settings.wants_sharing:
        notes.append(f"computes {train(works[0]).computed_tokens:,} of {count_tokens(steps[0]):,} tokens")
    if engine.compiler:
        notes += [f"{engine.compiler.graphs} graphs", f"recompiled: {engine.compiler.recompiled()}"]
    return measured | planned | start_up | {"notes": "; ".join(notes)}


# The peers


def _split_into_documents(pack):
    cuts = pack.offsets[1:-1]
    return [
        {"input_ids": ids.tolist(), "labels": labels.tolist()}
        for ids, labels in zip(np.split(pack.ids, cuts), np.split(pack.labels, cuts), strict=True)
    ]


def collate_padded(pack):
    """Make two batches, each padded to its longest document. With the padding, each is about as large as the pack."""
    documents = _split_into_documents(pack)
    np.random.default_rng(0).shuffle(documents)  # the packer sorted them
    batches = []
    for half in (documents[::2], documents[1::2]):
        if not half:
            continue
        ids = [torch.tensor(document["input_ids"]) for document in half]
        labels = [torch.tensor(document["labels"]) for document in half]
        batch = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        }
        batches.append(batch)
    return batches


def collate_flattened(pack, flash=False):
    """Make one batch with transformers' own collator for packed rows."""
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash)
    return [collator(_split_into_documents(pack))]


def _move_batch(batch, device):
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


def measure_peer(device, blueprint, peer, steps):
    """Measure the step of plain transformers. `peer` is from `choose_peers`. Collating is not timed."""
    attention, collate = peer
    torch.manual_seed(0)
    model = blueprint.skeleton(str(device)).train()
    model.set_attn_implementation(attention)
    dtype = compute_dtype("auto", device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def take_step(batches, target_tokens):
        total = 0
        for batch in batches:
            with autocast(device, dtype):
                loss = model(**batch, use_cache=False, num_items_in_batch=target_tokens).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    step_functions = []
    for step in steps:
        batches = [_move_batch(batch, device) for pack in step for batch in collate(pack)]
        target_tokens = sum(int(pack.segment_targets.sum()) for pack in step)
        step_functions.append(partial(take_step, batches, target_tokens))
    return measure(step_functions, steps, device)


def choose_peers(case, device):
    """Return, by each peer's label, its attention implementation in transformers and its collator."""
    if not case.has_peers:
        return {}
    if device.type != "cuda":
        collators = {"sdpa": collate_flattened}
    elif transformers.utils.is_flash_attn_2_available():
        collators = {"flash_attention_2": partial(collate_flattened, flash=True)}
    else:
        collators = {"sdpa": collate_flattened, "flex_attention": collate_flattened}
    peers = {f"transformers, {attention}": (attention, collate) for attention, collate in collators.items()}
    if case.data == "chats":
        peers["padded"] = ("sdpa", collate_padded)
    return peers


# The command


def _model_config(case, toy):
    changes = dict(case.model_changes)
    if toy:
        changes |= TOY
        if case.model == "Qwen3-30B-A3B":
            changes |= _TOY_EXPERTS
    return shape(case.model, **changes)


def _missing_package(case, settings):
    """Name the optional package that a contender needs, if it is not installed."""
    if case.adapter and not importlib.util.find_spec("peft"):
        return "peft"
    if case.quantized and not importlib.util.find_spec("bitsandbytes"):
        return "bitsandbytes"
    if settings.get("float8") and not importlib.util.find_spec("torchao"):
        return "torchao"
    return None


def _measure_when_planned(ranks, blueprint, planning, steps):
    return ranks.call(measure_ours, blueprint, planning.result(), steps)


def make_contenders(case_names, device, toy, threads):
    """Return, by case and label, the function that measures a contender. All plans start now, on the host's cores."""
    ranks = FreshRanks(device, "benchmarks.gpu")
    gpus = ranks.call(gpu_of_the_ranks)
    gpu = gpus[0] if gpus else GPUS["H100"]
    dtype = str(compute_dtype("auto", device)).removeprefix("torch.")
    contenders = {}
    for name in case_names:
        case = CASES[name]
        seq_len = 1024 if toy else case.seq_len
        config = _model_config(case, toy)
        blueprint = Blueprint(config, adapter=case.adapter, quantized=case.quantized)
        steps = make_steps(case.data, 2 if toy else 6, case.packs_per_step, seq_len, config.vocab_size)
        for label, settings in case.ours.items():
            if package := _missing_package(case, settings):
                print(f"{name}, {label}: left out, since {package} is not installed", flush=True)
                continue
            asked = EngineSettings(seq_len, case.packs_per_step, **settings)
            if device.type == "cpu":
                asked = asked.updated(compile=False)
            planning = threads.submit(_plan_in_planner_process, blueprint, asked, gpu, dtype, steps[1:])
            contenders[name, label] = partial(_measure_when_planned, ranks, blueprint, planning, steps)
        for label, peer in choose_peers(case, device).items():
            contenders[name, label] = partial(ranks.call, measure_peer, blueprint, peer, steps)
    return contenders


def _measure_or_say_why_not(contender, elapsed_s):
    if elapsed_s > _LAST_START_S:
        return {"notes": "left out, for lack of time"}
    try:
        return contender()
    except Exception as error:  # one failure should not cost the other figures
        traceback.print_exc()
        return {"failed": True, "notes": f"FAILED: {error!r:.400}"}


def benchmark(case_names, device, toy, out):
    """Measure every contender. `out` is rewritten after each, so a command that is cut off keeps what it has."""
    began = time.monotonic()
    results = {name: {} for name in case_names}
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as threads:
        for (name, label), contender in make_contenders(case_names, device, toy, threads).items():
            row = _measure_or_say_why_not(contender, time.monotonic() - began)
            results[name][label] = row
            print(f"{time.monotonic() - began:4.0f} s  {name}, {label}: {row.get('notes', 'measured')}", flush=True)
            out.write_text(json.dumps(results | {"machine": machine}, indent=2) + "\n")
        threads.shutdown(cancel_futures=True)  # the plans of what was left out
    return results


def _format_cell(row, column):
    if column not in row:
        return " " * 20
    decimals = 0 if "tokens" in column else 3
    return f"{row[column]:20,.{decimals}f}"


def print_table(results):
    columns = ("tokens_per_s", "planned_tokens_per_s", "peak_gb", "planned_gb", "reserved_gb", "loss")
    print(f"\n{'measured, unless planned':40}", *(f"{column:>20}" for column in columns))
    for name, rows in results.items():
        for label, row in rows.items():
            why_not_measured = "" if "loss" in row else row["notes"]
            print(f"{name}, {label}".ljust(40), *(_format_cell(row, column) for column in columns), why_not_measured)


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
    results = benchmark(options.cases or list(CASES), device, options.toy, options.out)
    print_table(results)
    for name, rows in results.items():
        for label, row in rows.items():
            if row.get("failed") and label in CASES[name].ours:  # a peer's failure is only reported
                raise SystemExit(1)


if __name__ == "__main__":
    main()
