"""Making a prepared model take packed images, and the check that it is then still exact."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from packing.core.errors import PackingError, brief
from packing.core.image_spans import IMAGE_KEYS, Image, ImageSetup, keys_of
from packing.core.tokens import IGNORE, Packs, offsets_of
from packing.model.agreement import first_reason
from packing.model.attention.backends import autocast
from packing.model.failures import is_machine_failure
from packing.model.isolation.check import Check, Isolation, Logits, awakened, ordinary_ids, reference_attention
from packing.model.isolation.probe import looking_ahead
from packing.model.isolation.regroup import regrouped
from packing.model.packed import make_batch
from packing.model.vision import Vision, inputs_alone
from packing.model.weights.towers import vision_trains

_TEXT = 3  # tokens before and after each image


def made_up(documents: Sequence[Sequence[Image | np.ndarray]], token: int) -> Packs:
    """One pack, from the images and runs of ids of each document."""
    parts = [part for document in documents for part in document]
    ids = np.concatenate([np.full(e.tokens, token) if isinstance(e, Image) else e for e in parts]).astype(np.int32)
    keys = np.concatenate([keys_of([e]) if isinstance(e, Image) else np.zeros(len(e), np.int64) for e in parts])
    lengths = np.array([sum(e.tokens if isinstance(e, Image) else len(e) for e in own) for own in documents])
    labels = np.where(keys > 0, IGNORE, ids)
    labels[offsets_of(lengths)[:-1]] = IGNORE
    packs = Packs.of(ids, labels, lengths)
    packs.token_columns[IMAGE_KEYS] = keys
    return packs.with_images({each.key: each for each in parts if isinstance(each, Image)})


def prepare_images(check: Check, setup: ImageSetup, isolation: Isolation, agree: bool = False) -> Isolation:
    """After `prepare`. `agree`: with the other ranks."""
    model, packed, reason = check.model, check.packed, None
    if setup.samples[0].tokens + 2 * _TEXT > check.seq_len:
        raise PackingError(
            f"Even a small image takes {setup.samples[0].tokens:,} tokens, and data.seq_len is {check.seq_len:,}. "
            "Raise that, or lower the images' size with data.processor_kwargs."
        )
    try:
        with awakened(packed):
            ahead = looking_ahead(packed, check.dtype)
            for module in (each for each in model.modules() if hasattr(each, "packing_setting")):
                module.packing_setting = replace(module.packing_setting, both_ways=module in ahead)
            model.packing_vision = Vision(setup, vision_trains(model), bool(ahead))
            check.packed.eval()
            first = _logits(check, setup, 0)
            difference = check.steady_difference(*first, isolation.tolerance, lambda: _logits(check, setup, 1))
            unused = model.packing_vision.trains and _leaves_weights_unused(check)
        if not difference <= isolation.tolerance:
            reason = f"a document's logits in a pack differ from its logits alone, by {difference:.1e} of their spread"
    except Exception as error:  # a model may raise anything
        if is_machine_failure(error):
            raise
        reason = f"{type(error).__name__}: {brief(error)}"
    packed.train().zero_grad(set_to_none=True)
    if reason := first_reason(reason, agree):
        vars(model).pop("packing_vision", None)
        raise PackingError(f"{type(model).__name__} is refused by the isolation check on images: {reason}.")
    unused = unused or any(each.rare_weights for each in regrouped(model).values())
    unused = unused if model.packing_vision.trains else isolation.unused_parameters
    return replace(isolation, difference=max(difference, isolation.difference), unused_parameters=unused, images=True)


def _logits(check: Check, setup: ImageSetup, seed: int) -> tuple[Logits, Logits]:
    """Of documents with no, one and two images: in a pack, and alone."""
    (small, large), rng = setup.samples, np.random.default_rng(seed)
    other = replace(small, key=small.key + large.key, inputs=small.inputs | _inverted(small))
    documents: list[list[Any]] = []
    for images in ([], [small], [large, other], [large], [other]):
        if sum(each.tokens + _TEXT for each in images) + _TEXT <= check.seq_len and len(documents) < 3:
            texts = rng.choice(ordinary_ids(check.model), (len(images) + 1, _TEXT))
            documents.append([texts[0], *(part for pair in zip(images, texts[1:], strict=True) for part in pair)])
    packs = made_up(documents, setup.token)
    batch = make_batch(packs.ids, packs.labels, packs.lengths, check.device, images=packs)
    watched = (packs.ids != setup.token) | (np.roll(packs.ids, 1) != setup.token)  # and each image's first token
    with torch.no_grad(), autocast(check.device, check.dtype):
        together, alone = check.logits_at(np.flatnonzero(watched).tolist(), **batch.inputs()), []
        with reference_attention(check.model, check.dtype):
            for own, (a, b) in zip(documents, pairwise(packs.offsets.tolist()), strict=True):
                inputs = inputs_alone(check.model, packs.ids[a:b], [e for e in own if isinstance(e, Image)], setup)
                alone.append(check.logits_at(np.flatnonzero(watched[a:b]).tolist(), **inputs))
    if hasattr(check.model.base_model, "rope_deltas"):  # Qwen keeps them for generating
        check.model.base_model.rope_deltas = None
    return list(together.split(list(map(len, alone)))), alone


def _leaves_weights_unused(check: Check) -> bool:
    with autocast(check.device, check.dtype):
        loss = check.packed(check.short).total  # with the made-up image
    loss.backward()
    return any(each.requires_grad and each.grad is None for each in check.packed.parameters())


def _inverted(image: Image) -> dict[str, Any]:
    return {name: ~each for name, each in image.inputs.items() if each.dtype == np.uint8}
