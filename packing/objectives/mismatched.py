"""Giving each prompt of a step another prompt's answer, in a way that does not depend on ranks or micro-batches.

As in TRL, each example takes the answer of the one before it, and the first takes the last's. The order is that of the
rows in their sources. But where prompts repeat, all first answers come before all second ones, and so on: otherwise
a prompt would get an answer of its own.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from packing.core.columns import IMAGE_KEYS, LABELS
from packing.core.tokens import IGNORE, Packs
from packing.objectives.base import WholeStep


@dataclass(frozen=True)
class _Answer:
    """What the ranks tell each other of an example."""

    origin: tuple[int, int, int]
    prompt_digest: int
    ids: np.ndarray  # from its first target to its last
    labels: np.ndarray


def mismatch_answers(step: WholeStep) -> Packs | None:
    """Return this rank's prompts with their new answers, cut to `seq_len`, each as a pack. None if it has no prompt.

    Every rank calls it.
    """
    examples = [example for packs in step.micro_batches for example in _split_examples(packs)]
    answers_by_rank = step.gather([answer for _, answer in examples])
    answers = [answer for rank_answers in answers_by_rank for answer in rank_answers]
    order = _order_of(answers)
    donors = dict(zip(order, order[-1:] + order[:-1], strict=True))
    first = sum(len(rank_answers) for rank_answers in answers_by_rank[: step.data_rank])
    joined = [
        _with_answer(prompt, answers[donors[number]], step.seq_len)
        for number, (prompt, _) in enumerate(examples, first)
    ]
    return Packs.join(joined) if joined else None


def _split_examples(packs: Packs) -> Iterator[tuple[Packs, _Answer]]:
    """Yield the prompt, as a pack, and the answer of each segment that has a target."""
    prefix_ids = packs.prefix_ids
    for segment in np.flatnonzero(packs.segment_targets).tolist():
        start, stop = packs.offsets[segment : segment + 2]
        targets = start + np.flatnonzero(packs.labels[start:stop] != IGNORE)
        in_prompt = slice(start, targets[0])
        in_answer = slice(targets[0], targets[-1] + 1)
        prompt = Packs.of(packs.ids[in_prompt], packs.labels[in_prompt], np.array([targets[0] - start]))
        if packs.images:
            image_keys = packs.columns[IMAGE_KEYS]
            prompt = prompt.with_columns({IMAGE_KEYS: image_keys[in_prompt]}).with_images(packs.images)
            if (later_images := np.flatnonzero(image_keys[in_answer])).size:  # their pixels stay on this rank
                in_answer = slice(targets[0], targets[0] + later_images[0])
        digest = xxhash.xxh3_64_intdigest(prefix_ids[in_prompt].astype(np.int64).tobytes())
        yield prompt, _Answer(packs.origins[segment].item(), digest, packs.ids[in_answer], packs.labels[in_answer])


def _order_of(answers: list[_Answer]) -> list[int]:
    """Return the answers' numbers, in the order in which each passes to the next."""

    def place_in_sources(number: int) -> tuple:
        answer = answers[number]
        return answer.origin, answer.prompt_digest, answer.ids.tolist(), answer.labels.tolist()

    in_row_order = sorted(range(len(answers)), key=place_in_sources)
    seen: Counter[int] = Counter()
    rounds = {}
    for number in in_row_order:
        rounds[number] = seen[answers[number].prompt_digest]
        seen[answers[number].prompt_digest] += 1
    return sorted(in_row_order, key=rounds.__getitem__)


def _with_answer(prompt: Packs, answer: _Answer, seq_len: int) -> Packs:
    ids = np.append(prompt.ids, answer.ids)[:seq_len]
    columns = prompt.columns | {LABELS: np.append(prompt.labels, answer.labels)[:seq_len]}
    if IMAGE_KEYS in columns:
        columns[IMAGE_KEYS] = np.pad(columns[IMAGE_KEYS], (0, len(ids) - len(prompt.ids)))
    return replace(prompt, ids=ids, lengths=np.array([len(ids)]), columns=columns)
