"""Images in a packed pass: the vision tower's features, each document's own positions, and which tokens see which."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from packing.core.columns import IMAGE_KEYS
from packing.core.errors import PackingError
from packing.core.image_spans import PIXELS, Image, ImageSetup, spans_of
from packing.core.ragged import ranges
from packing.core.tokens import Packs
from packing.model.batch import BatchImages, Blocks, Segments, on_device

_CPU = torch.device("cpu")
_GRID = "image_grid_thw"
_POSITION_AXES = 4  # a token's place in its document, and its time, row and column


@dataclass(frozen=True)
class VisionSetting:
    """How a prepared model takes images. It is set on the model as `packing_vision`."""

    setup: ImageSetup
    trains: bool  # some weight of the tower or the projector trains
    both_ways: bool  # in some layer, an image's tokens see each other both ways


def add_images(
    model: PreTrainedModel, segments: Segments, arguments: dict[str, Any]
) -> tuple[Segments, dict[str, Any]]:
    """Return a pass's boundaries and keyword arguments, with `images` turned into what the model takes.

    Every pass takes one form, whether or not it has an image, so that one graph serves and no rank waits.
    """
    arguments = dict(arguments)
    images: BatchImages | None = arguments.pop("images", None)
    vision: VisionSetting | None = getattr(model, "packing_vision", None)
    if not vision:
        raise PackingError("This batch has images. Prepare the model with `prepare_model(..., images=batches.images)`.")
    device = segments.cu_seqlens.device
    tokens = int(segments.host_cu_seqlens[-1])
    keys = _image_keys(images, tokens)

    features = _encode_images(model, vision, images, keys, device)
    if features is not None:
        arguments["mm_encoder_outputs"] = {"image": features}
    if hasattr(model.base_model, "get_rope_index"):
        arguments["position_ids"] = _positions(model, images, arguments["position_ids"], tokens)
    if vision.both_ways:
        segments = replace(segments, blocks=image_blocks(images, keys, device))
    return segments, arguments


def _image_keys(images: BatchImages | None, tokens: int) -> np.ndarray:
    """Return the column `IMAGE_KEYS` for the tokens that are computed, on all ranks and with their padding."""
    keys = np.zeros(tokens, np.int64)
    if images:
        computed = images.packs.column(IMAGE_KEYS)
        if images.tree:
            computed = computed[images.tree.tokens]
        keys[: len(computed)] = computed
    return keys


def tower_inputs(images: list[Image], setup: ImageSetup, device: torch.device) -> dict[str, Tensor]:
    """Return the tower's inputs, as the processor would give them for one document that has all these images."""
    is_tiled = images[0].inputs[PIXELS].ndim == 5  # [document, tiles, channels, height, width]
    inputs = {}
    for name, first in images[0].inputs.items():
        axis = 1 if is_tiled and first.ndim > 3 else 0
        joined = np.concatenate([image.inputs[name] for image in images], axis=axis)
        inputs[name] = on_device(device, joined, joined.dtype)
    # The pixels have travelled as bytes, and are normalised on the device.
    scale = on_device(device, setup.scale, np.float32)
    shift = on_device(device, setup.shift, np.float32)
    inputs[PIXELS] = torch.addcmul(shift, inputs[PIXELS].float(), scale)
    return inputs


def inputs_alone(model: PreTrainedModel, ids: np.ndarray, images: list[Image], setup: ImageSetup) -> dict[str, Any]:
    """Return the arguments with which plain transformers runs one document."""
    device = next(model.parameters()).device
    input_ids = torch.as_tensor(ids.astype(np.int64), device=device)[None]
    inputs: dict[str, Any] = {"input_ids": input_ids, "use_cache": False}
    if images:
        inputs |= tower_inputs(images, setup, device)
        inputs |= token_types(model, input_ids == setup.token)
    return inputs


def token_types(model: PreTrainedModel, is_image: Tensor) -> dict[str, Tensor]:
    """Return the arguments that tell this model which tokens belong to images. Some models take none."""
    accepted = inspect.signature(model.forward).parameters
    return {name: is_image.long() for name in ("token_type_ids", "mm_token_type_ids") if name in accepted}


def _encode_images(
    model: PreTrainedModel, vision: VisionSetting, images: BatchImages | None, keys: np.ndarray, device: torch.device
) -> ModelOutput | None:
    """Run the tower and the projector, and keep the features of the placeholders among this rank's tokens."""
    needed, used_rows = _images_of_rank(images, keys)
    if not needed:
        if not (vision.trains and torch.is_grad_enabled()):
            return None
        # DDP and FSDP need the same gradients from every rank. So a tower that trains runs on a made-up image, and no
        # row of the result is used.
        needed = [vision.setup.samples[0]]

    encode = model.base_model.get_image_features
    accepted = inspect.signature(encode).parameters
    inputs = tower_inputs(needed, vision.setup, device)
    output = encode(**{name: value for name, value in inputs.items() if name in accepted}, return_dict=True)

    placeholders = sum(image.tokens for image in needed)
    kept: dict[str, Any] = {"pooler_output": _keep_rows(output.pooler_output, used_rows, placeholders)}
    if "deepstack_features" in output:
        kept["deepstack_features"] = [
            _keep_rows(features, used_rows, placeholders) for features in output.deepstack_features
        ]
    return type(output)(**kept)


def _images_of_rank(images: BatchImages | None, keys: np.ndarray) -> tuple[list[Image], slice]:
    """Return the images that have a placeholder among this rank's tokens, and the rows of their features that do.

    Under sequence parallelism, the first and the last image may lie partly on other ranks.
    """
    if not images:
        return [], slice(0, 0)
    rank_tokens = images.rank_tokens
    spans = spans_of(keys)
    first = int(np.searchsorted(spans.stops, rank_tokens.start, side="right"))
    stop = int(np.searchsorted(spans.starts, rank_tokens.stop))
    needed = [images.packs.images[key] for key in spans.keys[first:stop]]
    if not needed:
        return [], slice(0, 0)
    rows_before = np.count_nonzero(keys[spans.starts[first] : rank_tokens.start])
    return needed, slice(rows_before, rows_before + np.count_nonzero(keys[rank_tokens]))


def _keep_rows(features: Tensor | list[Tensor], used_rows: slice, placeholders: int) -> Tensor | list[Tensor]:
    """Return some rows of the images' features, as if of one image. A tensor stays a tensor, and a list a list."""
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    rows = joined.flatten(0, -2)  # [placeholders, hidden]
    if len(rows) != placeholders:
        raise PackingError(
            f"The tower makes {len(rows)} tokens of images for which the processor makes {placeholders}."
        )
    return rows[None, used_rows] if isinstance(features, Tensor) else [rows[used_rows]]


def _positions(model: PreTrainedModel, images: BatchImages | None, text_positions: Tensor, tokens: int) -> Tensor:
    """Return the positions for multimodal RoPE: a token's place in its document, and its time, row and column.

    `text_positions` is [1, this rank's tokens], and the result [4, 1, this rank's tokens]. `tokens` counts those of all
    ranks, with their padding. Given only the text positions, Qwen's models would take them for all four.
    """
    if not images:
        return text_positions.expand(_POSITION_AXES, -1, -1).contiguous()
    shifts = _position_shifts(model, images.packs)
    if images.tree:
        shifts = shifts[:, images.tree.tokens]
    shifts = np.pad(shifts, ((0, 0), (0, tokens - shifts.shape[1])))
    return text_positions + on_device(text_positions.device, shifts[:, None, images.rank_tokens], np.int64)


def _position_shifts(model: PreTrainedModel, packs: Packs) -> np.ndarray:
    """Return how far each position lies from what plain text would have, [4, tokens]. The model's own rule says."""
    keys = packs.column(IMAGE_KEYS)
    text_positions = ranges(np.zeros_like(packs.lengths), packs.lengths)
    offsets = packs.offsets.tolist()
    shifts = np.zeros((_POSITION_AXES, len(keys)), np.int64)
    for segment in np.flatnonzero(packs.image_counts):
        span = slice(offsets[segment], offsets[segment + 1])
        grids = np.concatenate([packs.images[key].inputs[_GRID] for key in spans_of(keys[span]).keys])
        positions = model.base_model.get_rope_index(  # [3, 1, length]
            on_device(_CPU, packs.ids[None, span], np.int64),
            mm_token_type_ids=on_device(_CPU, keys[None, span] > 0, np.int64),
            image_grid_thw=torch.from_numpy(grids),
        )[0]
        shifts[1:, span] = positions[:, 0].numpy() - text_positions[span]
    return shifts


def image_blocks(images: BatchImages | None, keys: np.ndarray, device: torch.device) -> Blocks:
    """Make a block for each run of placeholders. Its keys are its document's tokens up to the run's end.

    The blocks get a second varlen call, in which an image's tokens see each other both ways with no mask.
    """
    edges = np.flatnonzero(np.diff(keys > 0, prepend=False, append=False))
    run_starts = edges[0::2]
    run_lengths = edges[1::2] - run_starts

    key_places = np.zeros(0, np.int64)
    key_counts = np.zeros(0, np.int64)
    if images:
        offsets = images.packs.offsets
        starts_in_pack = images.tree.tokens[run_starts] if images.tree else run_starts
        document_starts = offsets[np.searchsorted(offsets, starts_in_pack, side="right") - 1]
        key_counts = starts_in_pack + run_lengths - document_starts
        key_places = ranges(document_starts, key_counts)
        if images.tree:
            key_places = images.tree.places[key_places]

    queries = ranges(run_starts, run_lengths)
    output_rows = np.arange(len(keys))  # the blocks' outputs follow the causal ones
    output_rows[queries] = len(keys) + np.arange(len(queries))

    # An idle block of two tokens is added, so that the compiler never sees a size of 0 or 1.
    idle_tokens = [0, 0]
    places_on_device = on_device(device, np.append(key_places, idle_tokens), np.int32)
    key_segments = Segments.of(np.append(key_counts, len(idle_tokens)), device)
    query_lengths = np.append(run_lengths, len(idle_tokens))
    return Blocks(
        queries=on_device(device, np.append(queries, idle_tokens), np.int64),
        segments=Segments.of(query_lengths, device, key_places=places_on_device, keys=key_segments),
        outputs=on_device(device, output_rows, np.int64),
    )
