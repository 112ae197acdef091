"""Tiny random models, and the comparison of packed with separate documents."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from packing.model.batch import make_batch
from packing.model.devices import autocast
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel

VOCAB = 97
CPU = torch.device("cpu")
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SHAPE, "intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

ACCEPTED = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 8},
    "mistral": {**_LLAMA, "sliding_window": 4},
    "gemma2": {**_LLAMA, **_MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_LLAMA, **_MIXED},
    "phi3": _LLAMA,
    "gpt2": {**_SHAPE, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_neox": {**_SHAPE, "intermediate_size": 48},
    "phi": _LLAMA,  # its head has a bias
    "cohere": {**_LLAMA, "logit_scale": 0.25},
    "granite": {**_LLAMA, "logits_scaling": 3.0},
    "mixtral": {**_LLAMA, **_EXPERTS},
    "phimoe": {**_LLAMA, **_EXPERTS, "sliding_window": 4},  # the window is only in the mask
    "qwen2_moe": {
        **_LLAMA,
        **_MIXED,
        "use_sliding_window": True,
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "gpt_oss": {**_LLAMA, **_MIXED, **_EXPERTS},  # attention sinks
}


def tiny_config(kind, **changes):
    common = {
        "vocab_size": VOCAB,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.2,
    }
    return AutoConfig.for_model(kind, **{**common, **ACCEPTED[kind], **changes})


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(kind, **changes), attn_implementation="eager")


def prepared(kind, dtype=torch.float32, attention="auto", device=CPU, seq_len=64, **changes):
    """The packed model, an untouched copy, and what `prepare` reported."""
    model = tiny_model(kind, **changes).to(device)
    reference = copy.deepcopy(model)
    packed = PackedModel(model)
    return packed, reference, prepare(packed, seq_len, dtype, attention=attention)


def random_batch(lengths, device=CPU, seed=0, weight=1.0):
    ids = np.random.default_rng(seed).integers(3, VOCAB, sum(lengths))
    return make_batch(ids, ids, np.array(lengths), device, weight)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def packed_and_separate(packed, reference, lengths, dtype=torch.float32):
    """Logits, summed loss and gradient: of one pack, then of its documents one by one in float32."""
    device = next(reference.parameters()).device
    batch = random_batch(lengths, device)
    packed.eval()
    reference.eval()
    with autocast(device, dtype):
        logits = packed(**batch.inputs()).logits[0].float()
        loss = packed(batch).total
    loss.backward()
    documents = batch.input_ids[0].split(lengths)
    alone = [reference(input_ids=ids[None]).logits[0] for ids in documents]
    total = sum(F.cross_entropy(out[:-1], ids[1:], reduction="sum") for out, ids in zip(alone, documents, strict=True))
    total.backward()
    return (logits, loss, gradient(packed)), (torch.cat(alone), total, gradient(reference))


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def largest_error(actual, expected):
    """Among pairs of tensors. It is NaN if any is, which Python's `max` would not guarantee."""
    return np.max([relative_error(*pair) for pair in zip(actual, expected, strict=True)])


def assert_same(actual, expected, tolerance):
    for name, *pair in zip(("logits", "loss", "gradient"), actual, expected, strict=True):
        error = relative_error(*pair)
        assert error <= tolerance, f"{name} differ by {error:.2e}"


def random_tree(count, longest=60, seed=0, vocab=VOCAB):
    """Documents that branch off each other at any depth. Some are copies, and some a prefix of another."""
    rng = np.random.default_rng(seed)
    documents = [rng.integers(3, vocab, longest).tolist()]
    while len(documents) < count:
        parent = documents[rng.integers(len(documents))]
        kept = parent[: rng.choice([len(parent), rng.integers(1, len(parent) + 1), 0], p=[0.2, 0.7, 0.1])]
        grown = rng.integers(3, vocab, rng.integers(0, 12) * (len(documents) % 3 > 0) + 2 * (len(kept) < 2))
        documents.append((kept + grown.tolist())[:longest])
    return documents


def prompts_with_answers(prompts, prompt, answers, answer, vocab=VOCAB):
    """Documents of `prompt` and then `answer` tokens. Each of the `prompts` has that many `answers`."""
    rng = np.random.default_rng(0)
    starts = rng.integers(3, vocab, (prompts, prompt)).tolist()
    return [start + rng.integers(3, vocab, answer).tolist() for start in starts for _ in range(answers)]


def tree_batch(documents, device=CPU, **options):
    ids = np.concatenate(documents)
    return make_batch(ids, ids, np.array(list(map(len, documents))), device, **options)
