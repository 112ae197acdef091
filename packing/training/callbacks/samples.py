"""train.eval_samples: greedy answers to the evaluation set's first prompts."""

import functools
from itertools import pairwise
from typing import Any

import numpy as np
import torch.distributed as dist

from packing.core.columns import IMAGE_KEYS
from packing.core.image_spans import move_cuts_before_images, spans_of
from packing.core.tokens import IGNORE
from packing.engine.generation.sampling import Answer, Prompt, Sampling
from packing.model.agreement import gather_from_ranks
from packing.tokenization.encoder import Encoder
from packing.training.callbacks.builtin import WorkerCallback

_MOST_NEW_TOKENS = 64
_PLAIN_TEXT_PROMPT_TOKENS = 16


class Samples(WorkerCallback):
    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        if not self.state.job.config.train.eval_samples:
            return
        prompts = gather_from_ranks(self._find_prompts() if dist.get_rank() == 0 else [])[0]
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        metrics["eval_samples"] = [
            {"prompt": decode(prompt.ids), "completion": decode(answer.ids)}
            for prompt, answer in zip(prompts, self._answer(prompts), strict=True)
        ]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return Encoder(self.state.job.spec.tokenizer).reference

    def _answer(self, prompts: list[Prompt]) -> list[Answer]:
        """Answer all prompts at once, apart from those that leave less room than usual in `data.seq_len`."""
        engine = self.state.engine
        rooms = [min(_MOST_NEW_TOKENS, engine.settings.seq_len - len(prompt.ids)) for prompt in prompts]
        answers: dict[int, Answer] = {}
        for room in sorted(set(rooms)):
            numbers = [number for number in range(len(prompts)) if rooms[number] == room]
            generated = engine.generate([prompts[number] for number in numbers], Sampling(max_tokens=room))
            for number, (answer,) in zip(numbers, generated, strict=True):
                answers[number] = answer
        return [answers[number] for number in range(len(prompts))]

    def _find_prompts(self) -> list[Prompt]:
        """Take the first different prompts: what precedes a document's first target, or the beginning of plain text."""
        job = self.state.job
        assert job.evaluation_set
        prompts: dict[tuple[int, ...], Prompt] = {}
        for step in job.evaluation_set.steps():
            packs = step.packs
            prefix_ids = packs.prefix_ids  # these tell two images apart
            for start, stop in pairwise(packs.offsets.tolist()):
                length = int((packs.labels[start:stop] != IGNORE).argmax())
                if length == 1:  # all of it is trained on
                    length = min(_PLAIN_TEXT_PROMPT_TOKENS, (stop - start) // 2)
                image_keys = packs.column(IMAGE_KEYS)[start:stop]
                length = int(move_cuts_before_images(image_keys, np.array([length]))[0])
                if not length:
                    continue
                tokens = slice(start, start + length)
                images = [packs.images[key] for key in spans_of(image_keys[:length]).keys]
                prompts[tuple(prefix_ids[tokens].tolist())] = Prompt(packs.ids[tokens].tolist(), images)
                if len(prompts) == job.config.train.eval_samples:
                    return list(prompts.values())
        return list(prompts.values())
