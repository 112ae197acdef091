"""The weights that a run starts from, as a whole model on the CPU: loaded or random, with rows for new tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from packing.engine.distributed.layout import named_tensors
from packing.engine.loading.blueprint import Blueprint
from packing.model.structure import stop_tokens_of
from packing.model.weights.adapter_targets import stacked_experts, unmatched_targets
from packing.model.weights.experts.forward import experts_of
from packing.model.weights.experts.nf4 import quantizing_experts_as_they_load
from packing.model.weights.load import load_model, new_model
from packing.model.weights.quantized import formats_of
from packing.model.weights.random_weights import RandomWeights
from packing.model.weights.reward_model import score_layer_of
from packing.model.weights.saved_adapter import read_trained_tokens
from packing.model.weights.ties import is_tied
from packing.model.weights.vocabulary import grow_vocabulary, set_to_mean, untrained_tokens

Log = Callable[[str], Any]


@dataclass(frozen=True)
class SpecialTokens:
    """What the model's embeddings and generation config must know of the tokenizer and the data."""

    added: dict[str, int]  # all of the tokenizer's added tokens
    used: tuple[int, ...]  # those of them that the data has
    new: tuple[int, ...]  # those that the base model has no rows for
    stop: tuple[int, ...]  # those that end an answer, a call or a text


@dataclass(frozen=True)
class WholeModel:
    model: Any
    fresh_tokens: list[int]  # new and untrained tokens. Under LoRA their rows train beside the adapter.
    untied: bool = False  # as in `Blueprint`


@dataclass(frozen=True)
class InitialWeights:
    blueprint: Blueprint  # its source is a `ModelSource`
    tokens: SpecialTokens
    seed: int
    from_scratch: bool = False
    init_untrained_tokens: bool = False
    adapter_folder: str | None = None  # model.lora.init_from
    # For a run that goes on from a checkpoint: the fresh tokens that it began with. They are not looked for again.
    known_fresh_tokens: tuple[int, ...] | None = None

    def random_layers(self) -> RandomWeights | None:
        """Return None unless the model starts from scratch, and can be made a layer at a time."""
        if not self.from_scratch:
            return None
        random = RandomWeights(self.blueprint.skeleton(), self.seed)
        return random if random.possible() else None

    def load(self, log: Log, device: torch.device | None = None) -> WholeModel:
        """Make the whole model on the CPU, with its adapter. `device` is one to quantize on."""
        source = self.blueprint.source
        config = source.load_config()
        log("Drawing random weights..." if self.from_scratch else f"Loading the weights of {source.name}...")
        torch.manual_seed(self.seed)
        if random := self.random_layers():
            return self._from_random_layers(random)
        if self.from_scratch:
            model = new_model(config, "cpu", source.trust_remote_code, source.named_class)
        else:
            source.download_weights()
            with self._quantizing_early(device):
                model = load_model(source.name, config, "auto", source.named_class, self.seed, **source.options)

        untied = not is_tied(model)
        fresh_tokens = self._prepare_embeddings(model, log)
        self.set_stop_tokens(model)
        blueprint = replace(self.blueprint, trained_tokens=tuple(fresh_tokens))
        if stored_formats := formats_of(model):
            blueprint = replace(blueprint, quantized=stored_formats)
        has_experts = bool(stacked_experts(model))
        torch.manual_seed(self.seed)
        model = blueprint.apply_to(model, self.adapter_folder, device)
        if has_experts:
            _warn_about_experts(model, blueprint, log)
        if blueprint.adapter and (unmatched := unmatched_targets(model, blueprint.adapter)):
            log(f"Warning: model.lora.targets names {', '.join(unmatched)}, and no such module gets an adapter.")
        return WholeModel(model, fresh_tokens, untied)

    def set_stop_tokens(self, model: Any) -> None:
        """Make generation stop at the tokens that end the data's answers.

        Of the model's own stop tokens, only added tokens stay. A config that came with another tokenizer may name an
        ordinary token, which would cut answers short.
        """
        if score_layer_of(model):  # it does not generate
            return
        before = stop_tokens_of(model)
        added = set(self.tokens.added.values())
        after = list(dict.fromkeys([*(token for token in before if token in added), *self.tokens.stop]))
        if self.tokens.stop and after != before:
            model.generation_config.eos_token_id = after

    def _quantizing_early(self, device: torch.device | None) -> AbstractContextManager[None]:
        """Return the context to load the model in. If all its stacked experts end up in 4 bits, they do so at once."""
        adapter = self.blueprint.adapter
        if not (adapter and adapter.nf4_experts and self.blueprint.quantized):
            return nullcontext()
        stacks = [weight for experts in experts_of(self.blueprint.skeleton()) for weight in experts.parameters()]
        if not stacks or any(weight.ndim == 3 for weight in stacks):
            return nullcontext()
        return quantizing_experts_as_they_load(adapter.nf4_passes, device)

    def _from_random_layers(self, random: RandomWeights) -> WholeModel:
        model = self.blueprint.skeleton()
        placeholders = named_tensors(model)
        for part in range(len(random.parts)):
            for name, values in random.make(part).items():
                placeholder = placeholders[name]
                if isinstance(placeholder, nn.Parameter):
                    values = nn.Parameter(values, placeholder.requires_grad)
                torch.utils.swap_tensors(placeholder, values)
        self.set_stop_tokens(model)
        return WholeModel(model, list(self.tokens.new))

    def _prepare_embeddings(self, model: Any, log: Log) -> list[int]:
        """Add rows for the new tokens, deal with untrained ones, and return the fresh tokens."""
        new = list(self.tokens.new)
        vocab_size = self.blueprint.vocab_size
        assert vocab_size is not None
        if self.known_fresh_tokens is not None:
            untrained = [token for token in self.known_fresh_tokens if token not in new]
        else:
            untrained = untrained_tokens(model, [token for token in self.tokens.used if token not in new])
            if untrained and not self.from_scratch:
                log(self._describe_untrained(untrained))
        if untrained and self.init_untrained_tokens:
            set_to_mean(model, untrained)
        grow_vocabulary(model, vocab_size, new)
        in_adapter = read_trained_tokens(self.adapter_folder, vocab_size) if self.adapter_folder else []
        return list(dict.fromkeys(new + untrained + in_adapter))

    def _describe_untrained(self, untrained: list[int]) -> str:
        names = ", ".join(name for name, token in self.tokens.added.items() if token in untrained)
        if self.init_untrained_tokens:
            return f"The untrained tokens {names} start from the mean embedding."
        sentences = [f"Warning: the data uses {names}, which this model seems never to have been trained on."]
        if self.blueprint.adapter:
            sentences.append("Their rows train beside the adapter.")
        sentences.append(
            "Such tokens are a known cause of NaN: model.init_untrained_tokens=true starts them from the mean."
        )
        return " ".join(sentences)


class LazyModel:
    """Loads the whole model at most once: for the check of its precision, and then for `build`."""

    def __init__(self, weights: InitialWeights, log: Log, device: torch.device) -> None:
        self.weights = weights
        self._log = log
        self._device = device
        self._loaded: WholeModel | None = None

    def peek(self) -> Any:
        """Return the transformers model, and keep it."""
        self._loaded = self._loaded or self.weights.load(self._log, self._device)
        return self._loaded.model

    def take(self) -> WholeModel:
        """Return the model and forget it, so that it is freed once it has been sharded."""
        loaded = self._loaded or self.weights.load(self._log, self._device)
        self._loaded = None
        return loaded


def _warn_about_experts(model: Any, blueprint: Blueprint, log: Log) -> None:
    adapter = blueprint.adapter
    if adapter and not (adapter.experts or adapter.targets or adapter.placement):
        log("Warning: the experts get no adapter: peft has none for them with dropout, DoRA or train.expert_parallel.")
    if blueprint.quantized and stacked_experts(model):
        log("Warning: this run's stacked experts are not quantized, so the model takes nearly its full memory.")
