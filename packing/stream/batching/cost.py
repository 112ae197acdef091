"""A model of what tokens and images cost to train on, in FLOPs. It balances the ranks and gives the MFU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from packing.core.architectures import names_classifier, text_setting
from packing.core.image_spans import Image
from packing.core.tokens import Packs

if TYPE_CHECKING:  # the feeder uses this module, and does not load transformers
    from transformers import PreTrainedConfig

_FLOPS_PER_WEIGHT = 6.0  # for each token: 2 in the forward pass, and 4 in backward
_SCAN_WEIGHTS = 6  # times the squared width: the projections into and out of a state of twice the width
_MLP_LAYERS = ("mlp", "moe")
_SCAN_LAYERS = ("linear_attention", "mamba", "conv", "recurrent")


@dataclass(frozen=True)
class Tower:
    """The sizes of a vision transformer."""

    width: int
    depth: int
    inner: int  # the width of its MLPs
    patch_values: int  # how many numbers the pixels of one patch are
    tile_patches: int | None  # how many patches attend to each other. None: all of an image's.
    trains: bool

    @classmethod
    def from_model_config(cls, config: "PreTrainedConfig", trains: bool) -> Self | None:
        """Read the sizes from a transformers config. Returns None for a model that has no vision tower."""
        vision_config = getattr(config, "vision_config", None)

        def size(*names: str) -> int:
            for name in names:
                value = getattr(vision_config, name, None)
                if isinstance(value, int):
                    return value
            return 0

        patch_side = size("patch_size")
        if not patch_side:
            return None
        width = size("embed_dim", "hidden_size")
        frames = size("temporal_patch_size") or 1
        patches_per_side = size("image_size") // patch_side
        return cls(
            width=width,
            depth=size("depth", "num_hidden_layers"),
            inner=size("intermediate_size") or 4 * width,
            patch_values=3 * patch_side**2 * frames,
            tile_patches=patches_per_side**2 or None,
            trains=trains,
        )

    def flops(self, image: Image) -> float:
        """Estimate the tower's work on one image: its forward pass, and backward too if it trains."""
        patches = image.values / self.patch_values
        matmuls = 2 * (4 * self.width + 2 * self.inner) * self.width
        attention = 4 * (self.tile_patches or patches) * self.width
        passes = 3 if self.trains else 1
        return patches * self.depth * (matmuls + attention) * passes

    def activations(self, image: Image, recomputed: bool) -> float:
        """Estimate how many values the tower holds at its peak for one image, with or without recomputation."""
        patches = image.values / self.patch_values
        in_one_layer = 8 * self.width + 2 * self.inner
        saved_for_backward = 0
        if self.trains:
            saved_for_backward = self.depth * (2 * self.width if recomputed else in_one_layer)
        return image.values + patches * (saved_for_backward + in_one_layer)


@dataclass(frozen=True)
class Cost:
    """A segment of L tokens costs `linear`·L + `quadratic`·L² FLOPs, forward and backward together."""

    linear: float
    quadratic: float
    tower: Tower | None = None

    @classmethod
    def from_model_config(cls, config: "PreTrainedConfig", tower_trains: bool = False) -> Self:
        """Estimate from a transformers config, with the usual sizes for each kind of layer and full attention."""
        width = text_setting(config, "hidden_size", default=1)
        depth = text_setting(config, "num_hidden_layers", default=1)
        heads = text_setting(config, "num_attention_heads", default=0)
        head_size = text_setting(config, "head_dim", default=width // max(heads, 1))
        kv_heads = text_setting(config, "num_key_value_heads", default=0)
        inner = text_setting(config, "moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
        active_experts = text_setting(config, "num_experts_per_tok", default=1)

        usual_layers: list[str] = ["attention" if heads else "mamba"] * depth
        layer_types = text_setting(config, "layer_types", "layers_block_type", default=usual_layers)
        mlp_layers = sum(layer_type in _MLP_LAYERS for layer_type in layer_types)
        scan_layers = sum(layer_type in _SCAN_LAYERS for layer_type in layer_types)
        attention_layers = len(layer_types) - mlp_layers - scan_layers
        # Where MLPs are layers of their own, the other layers have none. Nor has a model without any attention.
        mlps = mlp_layers or (depth if heads else 0)
        # Configs do not say whether an MLP is gated, but `num_key_value_heads` came in together with gated MLPs.
        matrices_per_mlp = 3 if kv_heads else 2

        attention_weights = attention_layers * 2 * width * head_size * (heads + (kv_heads or heads))
        scan_weights = scan_layers * _SCAN_WEIGHTS * width**2
        mlp_weights = mlps * matrices_per_mlp * width * inner * active_experts
        head_weights = 0 if names_classifier(config) else width * config.get_text_config().vocab_size
        return cls(
            linear=_FLOPS_PER_WEIGHT * (attention_weights + scan_weights + mlp_weights + head_weights),
            quadratic=6.0 * attention_layers * heads * head_size,
            tower=Tower.from_model_config(config, tower_trains),
        )

    def segment_flops(self, lengths: np.ndarray) -> np.ndarray:
        """Compute the language model's work on segments of these lengths. Both arrays are `[segments]`."""
        return lengths * (self.linear + self.quadratic * lengths)

    def image_flops(self, packs: Packs) -> np.ndarray:
        """Compute the vision tower's work on the images of each segment, as `[segments]`."""
        segment_count = len(packs.lengths)
        segment_of_image = np.repeat(np.arange(segment_count), packs.image_counts)
        if not self.tower or not len(segment_of_image):
            return np.zeros(segment_count)
        flops = [self.tower.flops(image) for image in packs.images_in_order()]
        return np.bincount(segment_of_image, weights=flops, minlength=segment_count)

    def step_flops(self, tokens: int, squared_lengths: int, frozen: bool) -> float:
        """Compute the language model's work on a whole step.

        `frozen` weights, as under LoRA, need no gradient of their own, which is a third of their work.
        """
        return self.linear * tokens * (2 / 3 if frozen else 1) + self.quadratic * squared_lengths
