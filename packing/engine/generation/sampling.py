"""What generation takes and gives, and how each next token is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor

from packing.core import seeded
from packing.core.image_spans import Image


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]  # with any images' placeholders
    images: Sequence[Image] = ()  # decoded, and in the order of their placeholders


@dataclass(frozen=True)
class Sampling:
    max_tokens: int  # of an answer, with its stop token
    answers: int = 1  # for each prompt
    temperature: float = 0  # 0 takes the likeliest token
    seed: int = 0


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    finished: bool  # the last id is a stop token

    @classmethod
    def cut_at_stop(cls, ids: list[int], stop_tokens: Sequence[int]) -> "Answer":
        """Drop the padding that follows the first stop token."""
        for place, token in enumerate(ids):
            if token in stop_tokens:
                return cls(ids[: place + 1], finished=True)
        return cls(ids, finished=False)


@dataclass(frozen=True, order=True)
class Request:
    """One answer that is wanted."""

    prompt: int  # the prompt's place in the call
    answer: int  # the answer's place among that prompt's


@dataclass(frozen=True)
class Way:
    """Which of transformers' ways of saving work a model can take."""

    pads: bool  # prompts of different lengths may share a batch
    shares_prefill: bool  # a prompt is computed once for all its answers
    uses_cache: bool = True

    def shares_prefill_of(self, prompt: Prompt) -> bool:
        """The shared pass takes all tokens but the last, and no images. A model may mistake one token for a new one."""
        return self.shares_prefill and not prompt.images and len(prompt.ids) > 2

    def may_batch(self, first: Prompt, second: Prompt) -> bool:
        is_prefilled_alike = self.shares_prefill_of(first) == self.shares_prefill_of(second)
        return is_prefilled_alike and (self.pads or len(first.ids) == len(second.ids))


class SeededNoise(LogitsProcessor):
    """Adds Gumbel noise to the logits, so that the largest is a draw from their softmax at the temperature.

    transformers' own sampling draws for a whole batch from torch's global generator. Here each answer has a generator
    of its own, so it does not depend on its batch, its rank or the caller's random numbers.
    """

    def __init__(self, requests: Sequence[Request], sampling: Sampling, device: torch.device) -> None:
        self.temperature = sampling.temperature
        self.generators = [
            torch.Generator(device).manual_seed(seeded.number(sampling.seed, "answer", request.prompt, request.answer))
            for request in requests
        ]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` and the result are float32 [rows, vocabulary]."""
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self.generators, strict=True):
            row.exponential_(generator=generator)
        return scores - self.temperature * noise.log_()
