"""Making a prepared model take packed images, and the check that it is then still exact."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from packing.core.columns import IMAGE_KEYS
from packing.core.errors import PackingError, brief
from packing.core.image_spans import Image, ImageSetup, keys_of
from packing.core.ragged import offsets_of
from packing.core.tokens import IGNORE, Packs
from packing.model.agreement import first_reason
from packing.model.batch import make_batch
from packing.model.devices import autocast
from packing.model.failures import is_machine_failure
from packing.model.isolation.check import IsolationCheck, IsolationResult, LogitPair, describe_logit_difference
from packing.model.isolation.instruments import (
    has_unused_weights,
    noise_in_zero_weights,
    ordinary_ids,
    reference_attention,
)
from packing.model.isolation.probe import looking_ahead
from packing.model.isolation.regroup import regrouped
from packing.model.vision import VisionSetting, inputs_alone
from packing.model.weights.towers import vision_trains

_TEXT_TOKENS = 3  # before and after each image
_MOST_DOCUMENTS = 3

MixedDocument = Sequence[Image | np.ndarray]  # images, and runs of ids between them


def pack_with_images(documents: Sequence[MixedDocument], token: int) -> Packs:
    """Make one pack of made-up documents. `token` is the id of an image's placeholders."""
    id_runs = []
    key_runs = []
    lengths = []
    images = {}
    for document in documents:
        length = 0
        for part in document:
            if isinstance(part, Image):
                id_runs.append(np.full(part.tokens, token))
                key_runs.append(keys_of([part]))
                images[part.key] = part
            else:
                id_runs.append(part)
                key_runs.append(np.zeros(len(part), np.int64))
            length += len(id_runs[-1])
        lengths.append(length)
    ids = np.concatenate(id_runs).astype(np.int32)
    keys = np.concatenate(key_runs)
    labels = np.where(keys > 0, IGNORE, ids)
    labels[offsets_of(np.array(lengths))[:-1]] = IGNORE
    return Packs.of(ids, labels, np.array(lengths)).with_columns({IMAGE_KEYS: keys}).with_images(images)


def prepare_images(
    check: IsolationCheck, setup: ImageSetup, isolation: IsolationResult, agree: bool = False
) -> IsolationResult:
    """Make a model that `prepare` has passed take images too, or raise `PackingError`.

    Return the result of the check on text, `isolation`, combined with this one's. With `agree`, all ranks decide alike.
    """
    model = check.model
    smallest_image = setup.samples[0]
    if smallest_image.tokens + 2 * _TEXT_TOKENS > check.seq_len:
        raise PackingError(
            f"Even a small image takes {smallest_image.tokens:,} tokens, and data.seq_len is {check.seq_len:,}. "
            "Raise that, or lower the images' size with data.processor_kwargs."
        )

    reason = None
    try:
        with noise_in_zero_weights(check.packed):
            vision = _install_vision(check, setup)
            check.packed.eval()
            logits = _logit_pair(check, setup, seed=0)
            difference = check.steady_difference(logits, isolation.tolerance, lambda: _logit_pair(check, setup, seed=1))
            unused_parameters = isolation.unused_parameters
            if vision.trains:  # the check on text has found the tower unused, which from now on it never is
                unused_parameters = _leaves_weights_unused(check)
        if not difference <= isolation.tolerance:  # NaN fails too
            reason = describe_logit_difference(difference)
    except Exception as error:  # a model may raise anything
        if is_machine_failure(error):
            raise
        reason = f"{type(error).__name__}: {brief(error)}"
    check.packed.train()
    check.packed.zero_grad(set_to_none=True)

    if reason := first_reason(reason, agree):
        vars(model).pop("packing_vision", None)
        raise PackingError(f"{type(model).__name__} is refused by the isolation check on images: {reason}.")
    largest_difference = max(difference, isolation.difference)
    return replace(isolation, difference=largest_difference, unused_parameters=unused_parameters, images=True)


def _install_vision(check: IsolationCheck, setup: ImageSetup) -> VisionSetting:
    """Tell the model that it gets images, and each attention module whether their tokens see each other both ways."""
    both_ways = looking_ahead(check.packed, check.dtype)
    module: Any
    for module in check.model.modules():
        if hasattr(module, "packing_setting"):
            module.packing_setting = replace(module.packing_setting, both_ways=module in both_ways)
    check.model.packing_vision = VisionSetting(setup, trains=vision_trains(check.model), both_ways=bool(both_ways))
    return check.model.packing_vision


def _draw_documents(check: IsolationCheck, setup: ImageSetup, seed: int) -> list[MixedDocument]:
    """Make documents with no, one and two images. If one exceeds `seq_len`, a shorter one takes its place."""
    small, large = setup.samples
    inverted_pixels = {name: ~values for name, values in small.inputs.items() if values.dtype == np.uint8}
    inverted = replace(small, key=small.key + large.key, inputs=small.inputs | inverted_pixels)
    rng = np.random.default_rng(seed)
    documents: list[MixedDocument] = []
    for images in ([], [small], [large, inverted], [large], [inverted]):
        length = _TEXT_TOKENS + sum(image.tokens + _TEXT_TOKENS for image in images)
        if length > check.seq_len or len(documents) == _MOST_DOCUMENTS:
            continue
        texts = rng.choice(ordinary_ids(check.model), (len(images) + 1, _TEXT_TOKENS))
        parts = [texts[0]]
        for image, text in zip(images, texts[1:], strict=True):
            parts += [image, text]
        documents.append(parts)
    return documents


@torch.no_grad()
def _logit_pair(check: IsolationCheck, setup: ImageSetup, seed: int) -> LogitPair:
    """Return each document's logits in a pack and alone, at its text and at the first token of each image."""
    documents = _draw_documents(check, setup, seed)
    packs = pack_with_images(documents, setup.token)
    batch = make_batch(packs.ids, packs.labels, packs.lengths, check.device, images=packs)
    is_placeholder = packs.ids == setup.token
    is_compared = ~(is_placeholder & np.roll(is_placeholder, 1))
    offsets = packs.offsets.tolist()

    separate_logits = []
    with autocast(check.device, check.dtype):
        packed_logits = check.logits_at(np.flatnonzero(is_compared).tolist(), **batch.inputs())
        with reference_attention(check.model, check.dtype):
            for number, document in enumerate(documents):
                span = slice(offsets[number], offsets[number + 1])
                images = [part for part in document if isinstance(part, Image)]
                inputs = inputs_alone(check.model, packs.ids[span], images, setup)
                separate_logits.append(check.logits_at(np.flatnonzero(is_compared[span]).tolist(), **inputs))
    if hasattr(check.model.base_model, "rope_deltas"):
        check.model.base_model.rope_deltas = None  # Qwen keeps those of its last pass, and would generate with them
    counts = [len(logits) for logits in separate_logits]
    return LogitPair(actual=list(packed_logits.split(counts)), expected=separate_logits)


def _leaves_weights_unused(check: IsolationCheck) -> bool:
    """Whether a pass may leave a weight with no gradient, now that the tower runs in each."""
    with autocast(check.device, check.dtype):
        loss = check.packed(check.short).total  # the tower gets a made-up image
    loss.backward()
    has_rare_weights = any(regrouping.rare_weights for regrouping in regrouped(check.model).values())
    return has_unused_weights(check.packed) or has_rare_weights
