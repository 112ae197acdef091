"""The model's structure without its weights: what trains, what is frozen, and where adapters and 4-bit layers go."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from packing.model.structure import match_parameters
from packing.model.weights.adapter import add_adapter
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.experts.nf4 import quantize_experts
from packing.model.weights.load import freeze, new_model
from packing.model.weights.quantized import Format, dequantize, quantizable_layers, quantize
from packing.model.weights.reward_model import give_output_for_each_token, score_layer_of
from packing.model.weights.saved_adapter import load_adapter
from packing.model.weights.ties import untie
from packing.model.weights.towers import frozen_towers, park_towers, vision_modules


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to make the model without its weights, in any process."""

    source: Any  # a `ModelSource`, or a transformers config
    vocab_size: int | None = None  # if it differs from the source's
    adapter: Adapter | None = None
    trained_tokens: tuple[int, ...] = ()  # tokens whose embeddings train beside the adapter
    trust_remote_code: bool = False
    named_class: bool = True  # as in `ModelSource`
    frozen: tuple[str, ...] = ()  # the patterns of model.freeze
    quantized: bool | dict[str, Format] = False  # the 4-bit layers by name, or True for every layer that can be one
    has_images: bool = False  # in the data
    fully_trained_vision: tuple[str, ...] = ()  # those of `VISION_PARTS` that train whole
    untied: bool = False  # the loaded head has a weight of its own, whatever the config says

    def skeleton(self, device: str = "meta") -> Any:
        """Make the model with new weights, or on the meta device with none."""
        config = self._load_config()
        if self.vocab_size:
            config.get_text_config().vocab_size = self.vocab_size
        if self.untied:
            untie(config)
        return self.apply_to(new_model(config, device, self.trust_remote_code, self.named_class))

    def guess_untied(self) -> "Blueprint":
        """Set `untied` for a plan, which has no weights to go by.

        The files of a multimodal model, such as Mistral 3, follow its decoder's config even if its own says tied.
        """
        is_decoder_tied = getattr(self._load_config().get_text_config(), "tie_word_embeddings", True)
        return replace(self, untied=self.untied or not is_decoder_tied)

    def apply_to(self, model: Any, adapter_folder: str | None = None, device: torch.device | None = None) -> Any:
        """Give a model this structure, in place.

        `adapter_folder` has weights for the adapter to start from. `device` is one to quantize on.
        """
        if score_layer_of(model):
            give_output_for_each_token(model)
        towers = frozen_towers(model)  # before an adapter freezes everything else too
        if self.adapter:
            self._add_adapter(model, self.adapter, adapter_folder, device)
        else:
            dequantize(model)
            for tower in towers.values():  # a dequantized weight would train
                tower.requires_grad_(False)
            for part in self.fully_trained_vision:
                for module in vision_modules(model, part).values():
                    module.requires_grad_()
            freeze(model, self.frozen)

        # A tower that neither trains nor runs stays in host memory.
        still_frozen = frozen_towers(model)
        unused = {
            name: tower
            for name, tower in towers.items()
            if name in still_frozen and (not self.has_images or "audio" in name)
        }
        park_towers(model, unused)
        return model

    def _load_config(self) -> Any:
        return self.source.load_config() if hasattr(self.source, "load_config") else copy.deepcopy(self.source)

    def _add_adapter(self, model: Any, adapter: Adapter, folder: str | None, device: torch.device | None) -> None:
        formats = quantizable_layers(model, adapter.nf4_passes) if self.quantized is True else self.quantized or {}
        if formats and adapter.dora:
            # DoRA's magnitudes start from the weights as they will be, so those are quantized first.
            trained_whole = match_parameters(model, adapter.modules_to_save, "model.lora.modules_to_save")
            for name, layer_format in formats.items():
                if f"{name}.weight" not in trained_whole:
                    quantize(model.get_submodule(name).requires_grad_(False), {"": layer_format}, device)
        wrapper = add_adapter(model, adapter, self.trained_tokens)
        if folder:
            load_adapter(wrapper, folder)
        if formats:
            quantize(model, formats, device)
        if formats and adapter.nf4_experts:
            quantize_experts(model, adapter.nf4_passes, device)
