"""Dividing a rank's answers into batches that fit in its memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from packing.core.architectures import text_setting
from packing.engine.allocator import available_memory
from packing.engine.generation.sampling import Prompt, Request, Sampling, Way

_SPARE_HOST_BYTES = 4 << 30
_VALUE_BYTES = 4  # under autocast, float32 weights leave float32 keys and values
_COPIES_OF_LOGITS = 5  # as the model gives them, in float32, the noise, and their sum
_COPIES_OF_SCORES = 3  # in eager attention
_STATE_AS_TOKENS = 1024  # a scan's state in one layer takes at most about as much as the keys and values of so many


def spare_memory(device: torch.device) -> float:
    """Return the bytes that generation may take beside the weights, the gradients and the optimizer's state."""
    if device.type != "cuda":
        return _SPARE_HOST_BYTES
    return max(available_memory(device) - torch.cuda.memory_allocated(device), 0)


@dataclass(frozen=True)
class MemoryModel:
    """An upper estimate of the bytes that a batch takes."""

    per_token: int  # the KV cache, and one layer's keys and values repeated for every head
    per_row: int  # the logits of one position, and any scans' states
    per_score: int  # for each pair of a prompt's tokens

    @classmethod
    def of(cls, config: Any, *, is_eager: bool, has_scans: bool) -> "MemoryModel":
        """Estimate from a transformers config, as if every layer had full attention."""
        width = text_setting(config, "hidden_size", default=1)
        depth = text_setting(config, "num_hidden_layers", default=1)
        heads = text_setting(config, "num_attention_heads", default=1)
        kv_heads = text_setting(config, "num_key_value_heads", default=heads)
        head_size = text_setting(config, "qk_head_dim", "head_dim", default=width // heads)
        cached_values = 2 * depth * kv_heads * head_size
        state_values = _STATE_AS_TOKENS * cached_values if has_scans else 0
        return cls(
            per_token=_VALUE_BYTES * (cached_values + 2 * heads * head_size),
            per_row=_VALUE_BYTES * (_COPIES_OF_LOGITS * config.get_text_config().vocab_size + state_values),
            per_score=_VALUE_BYTES * (_COPIES_OF_SCORES * heads if is_eager else 1),
        )


@dataclass(frozen=True)
class BatchLimits:
    memory: MemoryModel
    spare_bytes: float
    prefill_tokens: int  # the most in the pass over a batch's prompts, with their padding
    way: Way

    @property
    def batch_bytes(self) -> float:
        """At most half the spare memory. It is rounded, so that the batches, and so their rounding, seldom change."""
        return 2 ** math.floor(math.log2(max(self.spare_bytes / 2, 1)))

    def divide(
        self, requests: Sequence[Request], prompts: Sequence[Prompt], sampling: Sampling
    ) -> Iterator[list[Request]]:
        """Yield the batches, each of at least one answer. `requests` come with the longest prompt first."""
        batch: list[Request] = []
        prefilled_rows = 0
        for request in requests:
            prompt = prompts[request.prompt]
            repeats_prompt = bool(batch) and batch[-1].prompt == request.prompt
            new_rows = 0 if repeats_prompt and self.way.shares_prefill_of(prompt) else 1
            if batch:
                first = prompts[batch[0].prompt]
                fits = self._fits(len(batch) + 1, prefilled_rows + new_rows, len(first.ids), sampling.max_tokens)
                if not fits or not self.way.may_batch(first, prompt):
                    yield batch
                    batch = []
                    prefilled_rows = 0
                    new_rows = 1
            batch.append(request)
            prefilled_rows += new_rows
        if batch:
            yield batch

    def _fits(self, rows: int, prefilled_rows: int, width: int, max_tokens: int) -> bool:
        memory = self.memory
        decoding_bytes = rows * (memory.per_row + memory.per_token * (width + max_tokens))
        pass_width = width if self.way.uses_cache else width + max_tokens
        score_bytes = prefilled_rows * memory.per_score * pass_width**2
        within_pass = prefilled_rows == 1 or prefilled_rows * pass_width <= self.prefill_tokens
        return within_pass and decoding_bytes + score_bytes <= self.batch_bytes
