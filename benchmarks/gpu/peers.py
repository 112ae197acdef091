"""The step of plain transformers, on padded batches and on its own packed path."""

from functools import partial

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.gpu.timing import measure
from packing.core.tokens import IGNORE
from packing.model.devices import autocast, compute_dtype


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
