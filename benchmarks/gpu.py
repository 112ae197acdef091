"""python -m benchmarks.gpu [--toy] [--runs N] [--out FILE]

The training step on one GPU, beside padded batches and transformers' own packed path. It needs torch, transformers,
numpy and xxhash, and neither Ray nor a network. Every contender has float32 weights under bfloat16 autocast, clips
the gradient and takes a fused AdamW step, on the same documents.
"""

import argparse
import copy
import importlib.util
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import alternate, show
from benchmarks.lengths import PROMPT_SHARE, draw_lengths
from packing.data.cost import Cost
from packing.data.packers import lay_out
from packing.data.packs import ORIGIN, Packs
from packing.data.ragged import offsets_of, ranges
from packing.model import attention
from packing.model.backends import autocast, compute_dtype
from packing.model.batch import IGNORE
from packing.model.load import new_model
from packing.model.packed import PackedModel
from packing.train.hardware import peak_flops
from packing.train.learner import Learner

# Llama 3.2 1B's shape, and one that a CPU runs in seconds.
SHAPES = {
    "max_position_embeddings": (8192, 1024),
    "vocab_size": (128256, 256),
    "hidden_size": (2048, 32),
    "intermediate_size": (8192, 64),
    "num_hidden_layers": (16, 2),
    "num_attention_heads": (32, 2),
    "num_key_value_heads": (8, 1),
}
PACKS_PER_STEP = 4


def make_steps(kind, steps, config):
    """Lists of packs, drawn from a block of a realistic size."""
    rng = np.random.default_rng(0)
    layout = lay_out(draw_lengths(kind, 7000 if kind == "chats" else 400), config.max_position_embeddings, "best_fit")
    layout = layout.reorder(rng.permutation(len(layout))[: steps * PACKS_PER_STEP])
    lengths = layout.length
    ids = rng.integers(0, config.vocab_size, lengths.sum(), np.int32)
    labels = ids.copy()
    labels[ranges(offsets_of(lengths)[:-1], np.maximum(lengths * PROMPT_SHARE[kind], 1).astype(np.int64))] = IGNORE
    packs = Packs(ids, labels, lengths, np.zeros(len(lengths), ORIGIN), layout.bounds)
    each = [packs.slice(i, i + 1) for i in range(len(packs))]
    return [each[i : i + PACKS_PER_STEP] for i in range(0, len(each), PACKS_PER_STEP)]


def make_model(toy, device):
    shape = {key: sizes[toy] for key, sizes in SHAPES.items()}
    torch.manual_seed(0)
    return new_model(transformers.LlamaConfig(**shape, tie_word_embeddings=True), str(device))


def make_learner(model, compiled=False):
    """The product's own step. Its config is spelt out, since a bare GPU host has no pydantic."""
    seq_len, device = model.config.max_position_embeddings, model.device
    train = SimpleNamespace(
        **{"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "max_grad_norm": 1.0},
        **{"sharding": "ddp", "sequence_parallel": 1, "forward_tokens": None, "loss_weighting": "token"},
        activation_checkpointing=False,
        compile=compiled,
    )
    config = SimpleNamespace(
        train=train, data=SimpleNamespace(seq_len=seq_len, seed=0), model=SimpleNamespace(attention="auto")
    )
    return Learner(config, PackedModel(model), device, compute_dtype("auto", device), lambda: None)


def _targets(step):
    return sum(int(pack.segment_targets.sum()) for pack in step)


def our_step(learner, step):
    learner.packed.model.set_attn_implementation(attention.NAME)
    info = SimpleNamespace(number=1, target_tokens=_targets(step), source_targets=(0,))
    share = SimpleNamespace(info=info, batches=step, rounds=len(step))
    return lambda rate: learner.step(share, rate, list).loss


def _documents(pack):
    ids, labels = (np.split(each, pack.segment_offsets[1:-1]) for each in (pack.ids, pack.labels))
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


def peer_step(learner, implementation, collate, step):
    """Plain transformers, on the learner's weights and optimizer. Collating is not timed."""
    model, device, targets = learner.packed.model, learner.device, _targets(step)
    model.set_attn_implementation(implementation)
    batches = [
        {name: each.to(device) if torch.is_tensor(each) else each for name, each in batch.items()}
        for pack in step
        for batch in collate(pack)
    ]

    def take(rate):
        total = 0
        for batch in batches:
            with autocast(device, learner.dtype):
                loss = model(**batch, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in learner.optimizer.param_groups:
            group["lr"] = rate
        learner.optimizer.step()
        learner.optimizer.zero_grad()
        return total.item()

    return take


def measure(make_step, steps, cost, device):
    """The learning rate is 0, so that every contender has the same weights and must find the same loss."""
    ready = [make_step(step) for step in steps]
    ready[0](0.0)  # warms up, and compiles
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    losses = [take(0.0) for take in ready[1:]]
    torch.get_device_module(device).synchronize()
    seconds = time.perf_counter() - began
    lengths = np.concatenate([pack.lengths for step in steps[1:] for pack in step])
    figures = {"tokens_per_s": int(lengths.sum()) / seconds, "loss": float(np.mean(losses))}
    return figures | ({"mfu": cost.of(lengths).sum() / seconds / peak} if (peak := peak_flops(device)) else {})


def _works(name, make_step, step):
    """A peer's path may be missing or too large on this GPU, which should not cost the other figures."""
    try:
        make_step(step)(0.0)
    except Exception as error:
        print(f"{name} failed, and is left out: {error!r:.300}", flush=True)
        return False
    return True


def benchmark(device, toy, runs, compiled):
    model = make_model(toy, device)
    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})  # the same weights, to compile
    learner = make_learner(model)
    print(f"Attention: {learner.prepared.backend}", flush=True)
    ours = {"packing": partial(our_step, learner)}
    if compiled:
        other = make_learner(twin, compiled=True)
        other.optimizer = learner.optimizer
        ours["packing, compiled"] = partial(our_step, other)
    if device.type == "cuda" and importlib.util.find_spec("flash_attn"):
        paths = {"flash_attention_2": partial(flattened, flash=True)}
    else:
        paths = dict.fromkeys(["sdpa", "flex_attention"] if device.type == "cuda" else ["sdpa"], flattened)
    peers = {f"transformers, {name}": partial(peer_step, learner, name, each) for name, each in paths.items()}
    cost, results = Cost.of_model(model.config), {}
    for kind, more in (("chats", {"padded": partial(peer_step, learner, "sdpa", padded)}), ("text", {})):
        steps = make_steps(kind, 2 if toy else 5, model.config)
        working = {name: each for name, each in (peers | more).items() if _works(name, each, steps[0])}
        learner.optimizer.zero_grad()  # of one that failed
        turns = {name: partial(measure, each, steps, cost, device) for name, each in (ours | working).items()}
        results[kind] = alternate(turns, runs)
        show(kind, results[kind])
    return results


def main():
    parser = argparse.ArgumentParser(description="Benchmark the training step on one GPU.")
    parser.add_argument("--toy", action="store_true", help="a tiny model and short packs, for a CPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out train.compile")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.toy):
        parser.error("torch sees no GPU. With --toy, it runs on the CPU.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        results = benchmark(device, options.toy, options.runs, not options.no_compile)
        dist.destroy_process_group()
    results["machine"] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
