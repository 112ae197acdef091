"""Balancing the ranks: what a segment costs to train on, and which rank gets each pack."""

import heapq
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing.core.image_spans import Image
from packing.core.tokens import Packs

_SWAPS = 32
_SCAN_WEIGHTS = 6  # times the squared width: the projections into and out of a state of twice the width
_GOOD_ENOUGH = 1.005


@dataclass(frozen=True)
class Tower:
    """A vision transformer, by its usual sizes."""

    width: int
    depth: int
    inner: int
    patch_values: int  # in the pixels of one patch
    tile_patches: int | None  # that see each other. None: all of an image's.
    trains: bool

    @classmethod
    def of(cls, config: Any, trains: bool) -> "Tower | None":
        own = getattr(config, "vision_config", None)

        def setting(*names: str) -> int:
            return next((each for name in names if isinstance(each := getattr(own, name, None), int)), 0)

        width, patch = setting("embed_dim", "hidden_size"), setting("patch_size")
        if not patch:
            return None
        values, side = 3 * patch**2 * (setting("temporal_patch_size") or 1), setting("image_size") // patch
        inner = setting("intermediate_size") or 4 * width
        return cls(width, setting("depth", "num_hidden_layers"), inner, values, side**2 or None, trains)

    def flops(self, image: Image) -> float:
        patches = image.values / self.patch_values
        each = 2 * (4 * self.width + 2 * self.inner) * self.width + 4 * (self.tile_patches or patches) * self.width
        return patches * self.depth * each * (3 if self.trains else 1)

    def activations(self, image: Image, recomputed: bool) -> float:
        """How many values a pass holds at its peak."""
        layer = 8 * self.width + 2 * self.inner
        kept = self.depth * (2 * self.width if recomputed else layer) * self.trains
        return image.values + image.values / self.patch_values * (kept + layer)


@dataclass(frozen=True)
class Cost:
    """A segment of L tokens costs `linear`·L + `quadratic`·L², forward and backward."""

    linear: float
    quadratic: float
    tower: "Tower | None" = None

    def of_images(self, packs: Packs) -> np.ndarray:
        """The tower's work for each segment."""
        segments = np.repeat(np.arange(len(packs.lengths)), packs.image_counts)
        if not self.tower or not len(segments):
            return np.zeros(len(packs.lengths))
        return np.bincount(segments, list(map(self.tower.flops, packs.images_in_order())), len(packs.lengths))

    def of(self, lengths: np.ndarray) -> np.ndarray:
        return lengths * (self.linear + self.quadratic * lengths)

    def of_step(self, tokens: int, squared_lengths: int, frozen: bool) -> float:
        """Frozen weights need no gradient of their own, which is a third of their work."""
        return self.linear * tokens * (2 / 3 if frozen else 1) + self.quadratic * squared_lengths

    @classmethod
    def of_model(cls, config: Any, tower_trains: bool = False) -> "Cost":
        """From a transformers config. It takes the usual sizes for each kind of layer, and attention as full."""
        config, tower = config.get_text_config(), Tower.of(config, tower_trains)

        def setting(*names: str, default: Any) -> Any:
            for name in names:
                with suppress(Exception):  # one that differs by layer raises
                    if isinstance(value := getattr(config, name, None), type(default)) and value:
                        return value
            return default

        width, depth = setting("hidden_size", default=1), setting("num_hidden_layers", default=1)
        heads = setting("num_attention_heads", default=0)
        head_size = setting("head_dim", default=width // max(heads, 1))
        kv_heads = setting("num_key_value_heads", default=0)  # it came in together with gated MLPs
        inner = setting("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
        mlp = (2 + bool(kv_heads)) * width * inner * setting("num_experts_per_tok", default=1)
        kinds = setting("layer_types", "layers_block_type", default=[]) or ["attention" if heads else "mamba"] * depth
        mlps = sum(kind in ("mlp", "moe") for kind in kinds)  # where these are layers, the others have none
        scans = sum(kind in ("linear_attention", "mamba", "conv", "recurrent") for kind in kinds)
        attending = len(kinds) - mlps - scans
        weights = attending * 2 * width * head_size * (heads + (kv_heads or heads)) + scans * _SCAN_WEIGHTS * width**2
        weights += (mlps or depth * bool(heads)) * mlp + width * config.vocab_size
        return cls(6.0 * weights, 6.0 * attending * heads * head_size, tower)


def balance(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Each pack's rank: the most expensive first to the least loaded, then swaps that relieve the most loaded."""
    if ranks == 1 or len(costs) <= ranks:
        return np.arange(len(costs)) % ranks
    chosen, each = [0] * len(costs), costs.tolist()
    heap = [(0.0, rank) for rank in range(ranks)]
    for pack in np.argsort(-costs, kind="stable").tolist():
        load, chosen[pack] = heap[0]
        heapq.heapreplace(heap, (load + each[pack], chosen[pack]))
    owners = np.array(chosen)
    for _ in range(_SWAPS):
        loads = np.bincount(owners, costs, ranks)
        slowest = loads.argmax()
        if loads[slowest] <= _GOOD_ENOUGH * loads.mean():
            break
        slowest_packs = np.flatnonzero(owners == slowest)
        relief = costs[slowest_packs, None] - costs
        worse_of_two = np.maximum(loads[slowest] - relief, loads[owners] + relief)
        mine, theirs = divmod(int(worse_of_two.argmin()), len(costs))
        if worse_of_two[mine, theirs] >= loads[slowest]:
            break
        owners[slowest_packs[mine]], owners[theirs] = owners[theirs], slowest
    return owners
