"""Images in a packed pass: the tower's features, each document's own positions, and who sees whom."""

import inspect
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.core.errors import PackingError
from packing.core.image_spans import IMAGE_KEYS, PIXELS, Image, ImageSetup, spans_of
from packing.core.tokens import ranges
from packing.model.packed import BatchImages, Blocks, Segments, on_device

_CPU = torch.device("cpu")
_GRID = "image_grid_thw"


@dataclass(frozen=True)
class Vision:
    """Set on the model as `packing_vision`."""

    setup: ImageSetup
    trains: bool  # some weight of the tower or the projector does
    both_ways: bool  # in some layer


def with_images(model: Any, segments: Segments, arguments: dict[str, Any]) -> tuple[Segments, dict[str, Any]]:
    """Every pass takes one form, whether or not it has an image, so that one graph serves and no rank waits."""
    arguments, vision = dict(arguments), getattr(model, "packing_vision", None)
    images: BatchImages | None = arguments.pop("images", None)
    if not vision:
        raise PackingError("This batch has images. Prepare the model with `prepare_model(..., images=batches.images)`.")
    device, keys = segments.cu_seqlens.device, np.zeros(int(segments.host_cu_seqlens[-1]), np.int64)
    if images:
        computed = images.packs.token_columns[IMAGE_KEYS][images.tree.tokens if images.tree else slice(None)]
        keys[: len(computed)] = computed
    if (features := _features(model, vision, images, keys, device)) is not None:
        arguments["mm_encoder_outputs"] = {"image": features}
    if hasattr(model.base_model, "get_rope_index"):
        arguments["position_ids"] = _positions(model, images, arguments["position_ids"], len(keys))
    return replace(segments, blocks=_blocks(images, keys, device)) if vision.both_ways else segments, arguments


def tower_inputs(images: list[Image], setup: ImageSetup, device: torch.device) -> dict[str, Tensor]:
    """As the processor gives them for one document that has all these."""
    tiled, inputs = images[0].inputs[PIXELS].ndim == 5, {}
    for name, first in images[0].inputs.items():
        joined = np.concatenate([each.inputs[name] for each in images], axis=int(tiled and first.ndim > 3))
        inputs[name] = on_device(device, joined, joined.dtype)
    scale, shift = (on_device(device, each, np.float32) for each in (setup.scale, setup.shift))
    return inputs | {PIXELS: torch.addcmul(shift, inputs[PIXELS].float(), scale)}


def inputs_alone(model: Any, ids: np.ndarray, images: list[Image], setup: ImageSetup) -> dict[str, Any]:
    """What plain transformers takes for one document."""
    device = next(model.parameters()).device
    input_ids = torch.as_tensor(ids.astype(np.int64), device=device)[None]
    media = tower_inputs(images, setup, device) | token_types(model, input_ids == setup.token) if images else {}
    return {"input_ids": input_ids, "use_cache": False, **media}


def token_types(model: Any, is_image: Tensor) -> dict[str, Tensor]:
    known = inspect.signature(model.forward).parameters
    return {name: is_image.long() for name in ("token_type_ids", "mm_token_type_ids") if name in known}


def _features(model: Any, vision: Vision, images: BatchImages | None, keys: np.ndarray, device: torch.device) -> Any:
    """Of the placeholders among this rank's tokens.

    DDP and FSDP need the same gradients from every rank. So a tower that trains runs on a made-up image where there is
    none, and no row of the result is used.
    """
    own, (starts, stops, found) = images.own if images else slice(0, 0), spans_of(keys)
    first, last = int(np.searchsorted(stops, own.start, "right")), int(np.searchsorted(starts, own.stop))
    needed = [images.packs.images[key] for key in found[first:last]] if images else []
    if not needed and not (vision.trains and torch.is_grad_enabled()):
        return None
    skipped = np.count_nonzero(keys[starts[first] : own.start]) if needed else 0
    used, needed = slice(skipped, skipped + np.count_nonzero(keys[own])), needed or [vision.setup.samples[0]]
    encode = model.base_model.get_image_features
    inputs = tower_inputs(needed, vision.setup, device)
    output = encode(**{k: e for k, e in inputs.items() if k in inspect.signature(encode).parameters}, return_dict=True)

    def cut(features: Any) -> Any:
        rows = (features if isinstance(features, Tensor) else torch.cat(list(features))).flatten(0, -2)
        if len(rows) != (wanted := sum(each.tokens for each in needed)):
            raise PackingError(f"The tower makes {len(rows)} tokens of images for which the processor makes {wanted}.")
        return rows[None, used] if isinstance(features, Tensor) else [rows[used]]

    kept = {"pooler_output": cut(output.pooler_output)}
    if "deepstack_features" in output:
        kept["deepstack_features"] = list(map(cut, output.deepstack_features))
    return type(output)(**kept)


def _positions(model: Any, images: BatchImages | None, plain: Tensor, tokens: int) -> Tensor:
    """[4, 1, tokens]: a token's place in its document, and its time, row and column. Given only the first, Qwen's
    models would take it for all."""
    if not images:
        return plain.expand(4, -1, -1).contiguous()
    packs, keys = images.packs, images.packs.token_columns[IMAGE_KEYS]
    counting = ranges(0 * packs.lengths, packs.lengths)
    shifts, edges = np.zeros((4, len(keys)), np.int64), list(pairwise(packs.offsets.tolist()))
    for start, stop in (edges[each] for each in np.flatnonzero(packs.image_counts)):
        grids = np.concatenate([packs.images[key].inputs[_GRID] for key in spans_of(keys[start:stop]).keys])
        ids, types = (on_device(_CPU, each[None, start:stop], np.int64) for each in (packs.ids, keys > 0))
        own = model.base_model.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.from_numpy(grids))[0]
        shifts[1:, start:stop] = own[:, 0].numpy() - counting[start:stop]
    shifts = shifts[:, images.tree.tokens] if images.tree else shifts
    shifts = np.pad(shifts, ((0, 0), (0, tokens - shifts.shape[1])))[:, None, images.own]
    return plain + on_device(plain.device, shifts, np.int64)


def _blocks(images: BatchImages | None, keys: np.ndarray, device: torch.device) -> Blocks:
    """One for each run of placeholders; and an idle one, so that the compiler never sees a size of 0 or 1."""
    starts, stops = np.flatnonzero(np.diff(keys > 0, prepend=False, append=False)).reshape(-1, 2).T
    seen, counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
    if images:
        firsts, offsets = images.tree.tokens[starts] if images.tree else starts, images.packs.offsets
        documents = offsets[np.searchsorted(offsets, firsts, "right") - 1]
        counts = firsts + stops - starts - documents
        seen = images.tree.places[ranges(documents, counts)] if images.tree else ranges(documents, counts)
    queries, outputs = ranges(starts, stops - starts), np.arange(len(keys))
    outputs[queries] = len(keys) + np.arange(len(queries))
    places, key_bounds = on_device(device, np.append(seen, [0, 0]), np.int32), Segments.of(np.append(counts, 2), device)
    return Blocks(
        on_device(device, np.append(queries, [0, 0]), np.int64),
        Segments.of(np.append(stops - starts, 2), device, None, places, key_bounds),
        on_device(device, outputs, np.int64),
    )
