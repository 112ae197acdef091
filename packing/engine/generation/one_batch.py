"""One batch of answers, from transformers' `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Cache, GenerationConfig, LogitsProcessorList

from packing.core.image_spans import ImageSetup
from packing.engine.generation.sampling import Answer, Prompt, Request, Sampling, SeededNoise, Way
from packing.model.batch import on_device
from packing.model.vision import token_types, tower_inputs


@dataclass(frozen=True)
class BatchGenerator:
    """`model` is a transformers model that has one of transformers' own attention functions for now."""

    model: Any
    device: torch.device
    sampling: Sampling
    stop_tokens: Sequence[int]
    images: ImageSetup | None

    def __call__(self, requests: Sequence[Request], prompts: Sequence[Prompt], way: Way) -> list[Answer]:
        """Return an answer for each request. The way must allow their prompts in one batch."""
        inputs = self._inputs([prompts[request.prompt] for request in requests])
        distinct, rows = np.unique([request.prompt for request in requests], return_inverse=True)
        if way.shares_prefill_of(prompts[distinct[0]]) and len(distinct) < len(requests):
            inputs |= self._prefill([prompts[number] for number in distinct], rows)

        processors = LogitsProcessorList()
        if self.sampling.temperature:
            processors.append(SeededNoise(requests, self.sampling, self.device))
        sequences = self._generate(
            inputs,
            max_new_tokens=self.sampling.max_tokens,
            use_cache=way.uses_cache,
            eos_token_id=list(self.stop_tokens) or None,
            # A pass over an answer with a placeholder would find no image for it.
            suppress_tokens=[self.images.token] if self.images else None,
            logits_processor=processors,
        )
        new_ids = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        return [Answer.cut_at_stop(ids, self.stop_tokens) for ids in new_ids]

    @property
    def pad_token(self) -> int:
        """Any token but an image's placeholder will do, since it is masked or cut off."""
        return 1 if self.images and self.images.token == 0 else 0

    def _inputs(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """Pad the prompts on the left, to [rows, width], and add their images."""
        width = max(len(prompt.ids) for prompt in prompts)
        ids = np.full((len(prompts), width), self.pad_token)
        mask = np.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt.ids) :] = prompt.ids
            mask[row, -len(prompt.ids) :] = 1
        inputs = {
            "input_ids": on_device(self.device, ids, np.int64),
            "attention_mask": on_device(self.device, mask, np.int64),
        }
        if images := [image for prompt in prompts for image in prompt.images]:
            assert self.images
            inputs |= tower_inputs(images, self.images, self.device)
            inputs |= token_types(self.model, inputs["input_ids"] == self.images.token)
        return inputs

    def _prefill(self, prompts: Sequence[Prompt], rows: np.ndarray) -> dict[str, Cache]:
        """Return `generate`'s argument with a cache of all but each prompt's last token. `rows` index `prompts`."""
        inputs = self._inputs([Prompt(prompt.ids[:-1]) for prompt in prompts])
        output = self._generate(inputs, max_new_tokens=1, use_cache=True, return_dict_in_generate=True)
        # The argument has the name of this field, which differs between releases of transformers.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        for cache in caches.values():
            if cache.get_seq_length() != inputs["input_ids"].shape[1]:  # `generate` would add the prompts a second time
                raise ValueError("This model's cache does not count its tokens.")
            cache.reorder_cache(on_device(self.device, rows, np.int64))
        return caches

    def _generate(self, inputs: dict[str, Any], **options: Any) -> Any:
        try:
            with _without_own_generation_config(self.model):
                return self.model.generate(
                    **inputs,
                    **options,
                    do_sample=False,
                    pad_token_id=self.pad_token,
                    synced_gpus=False,  # it would need as many batches on every rank
                )
        finally:
            if hasattr(self.model.base_model, "rope_deltas"):
                self.model.base_model.rope_deltas = None  # Qwen keeps those of its last batch, and would use them again


@contextmanager
def _without_own_generation_config(model: Any) -> Iterator[None]:
    """`generate` takes every option that it is not given from the model, such as a repetition penalty or beams."""
    stored_config = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = stored_config
