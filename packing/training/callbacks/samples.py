"""train.eval_samples: greedy answers to the evaluation set's first prompts.

Each new token takes a packed forward pass, so this works under any parallel layout.
"""

import functools
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch.distributed as dist

from packing.core.columns import IMAGE_KEYS
from packing.core.tokens import IGNORE, Packs
from packing.model.agreement import gather_from_ranks
from packing.tokenization.encoder import Encoder
from packing.training.callbacks.builtin import WorkerCallback

_MOST_NEW_TOKENS = 64
_PLAIN_TEXT_PROMPT_TOKENS = 16


@dataclass
class _Sample:
    prompt: Packs  # one segment, with its images
    completion: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt.ids) + len(self.completion)

    def with_next_token_as_target(self) -> Packs:
        """Return the tokens so far, and after them a placeholder that is the only target."""
        ids = np.array([*self.prompt.ids, *self.completion, 0], np.int32)
        labels = np.full(len(ids), IGNORE, np.int32)
        labels[-1] = 0
        image_keys = np.pad(self.prompt.column(IMAGE_KEYS), (0, len(ids) - len(self.prompt.ids)))
        packs = Packs.of(ids, labels, np.array([len(ids)]))
        return packs.with_columns({IMAGE_KEYS: image_keys}).with_images(self.prompt.images)


class Samples(WorkerCallback):
    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        if not self.state.job.config.train.eval_samples:
            return
        prompts = gather_from_ranks(self._find_prompts() if dist.get_rank() == 0 else [])[0]
        samples = [_Sample(prompt) for prompt in prompts]
        for _ in range(_MOST_NEW_TOKENS):
            self._add_one_token([sample for sample in samples if not self._has_ended(sample)])
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        metrics["eval_samples"] = [
            {"prompt": decode(sample.prompt.ids.tolist()), "completion": decode(sample.completion)}
            for sample in samples
        ]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return Encoder(self.state.job.spec.tokenizer).reference

    def _has_ended(self, sample: _Sample) -> bool:
        job = self.state.job
        has_stopped = bool(sample.completion) and sample.completion[-1] in job.spec.stop_tokens
        return has_stopped or len(sample) >= job.config.data.seq_len

    def _add_one_token(self, samples: list[_Sample]) -> None:
        if not samples:
            return
        per_pass = max(self.state.job.config.data.seq_len // max(map(len, samples)), 1)
        for first in range(0, len(samples), per_pass):
            together = samples[first : first + per_pass]
            packs = Packs.join([sample.with_next_token_as_target() for sample in together])
            for sample, token in zip(together, self.state.engine.likeliest_tokens(packs), strict=True):
                sample.completion.append(token)

    def _find_prompts(self) -> list[Packs]:
        """Take the first different prompts: what precedes a document's first target, or the beginning of plain text."""
        job = self.state.job
        assert job.evaluation_set
        prompts: dict[tuple[int, ...], Packs] = {}
        for step in job.evaluation_set.steps():
            packs = step.packs
            for start, stop in pairwise(packs.offsets.tolist()):
                length = int((packs.labels[start:stop] != IGNORE).argmax())
                if length == 1:  # all of it is trained on
                    length = min(_PLAIN_TEXT_PROMPT_TOKENS, (stop - start) // 2)
                if not length:
                    continue
                tokens = slice(start, start + length)
                prompt = Packs.of(packs.ids[tokens], packs.ids[tokens], np.array([length]))
                prompt = prompt.with_columns({IMAGE_KEYS: packs.column(IMAGE_KEYS)[tokens]})
                prompts[tuple(prompt.prefix_ids.tolist())] = prompt.with_images(packs.images)
                if len(prompts) == job.config.train.eval_samples:
                    return list(prompts.values())
        return list(prompts.values())
