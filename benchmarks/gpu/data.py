"""Steps of random tokens, in documents of realistic lengths. A step is a list of `Packs`, with one pack in each."""

import numpy as np

from benchmarks.lengths import PROMPT_SHARE, draw_lengths
from packing.core.ragged import offsets_of, ranges
from packing.core.tokens import IGNORE, Packs
from packing.stream.pack.packers import lay_out

_ANSWERS_PER_PROMPT = 8  # in the case "shared"


def answers_to_a_prompt(seq_len, vocab_size, rng):
    """Make one pack of documents that begin with the same prompt. The prompt is three quarters of a document."""
    length = seq_len // _ANSWERS_PER_PROMPT
    prompt_length = 3 * length // 4
    ids = rng.integers(0, vocab_size, (_ANSWERS_PER_PROMPT, length), np.int32)
    ids[:, :prompt_length] = ids[0, :prompt_length]
    labels = np.where(np.arange(length) < prompt_length, IGNORE, ids)
    return Packs.of(ids.flatten(), labels.flatten(), np.full(_ANSWERS_PER_PROMPT, length))


def draw_packs(kind, count, seq_len, vocab_size, rng):
    """Pack a block of a realistic size, draw `count` of its packs, and fill them with random tokens."""
    documents_in_block = 7000 if kind == "chats" else 400
    layout = lay_out(draw_lengths(kind, documents_in_block), seq_len, "best_fit")
    layout = layout.take_packs(rng.permutation(len(layout))[:count])
    lengths = layout.length
    ids = rng.integers(0, vocab_size, lengths.sum(), np.int32)
    prompt_lengths = np.maximum(lengths * PROMPT_SHARE[kind], 1).astype(np.int64)
    labels = ids.copy()
    labels[ranges(offsets_of(lengths)[:-1], prompt_lengths)] = IGNORE
    packs = Packs.of(ids, labels, lengths, layout.bounds)
    return [packs.slice(number, number + 1) for number in range(len(packs))]


def make_steps(kind, steps, packs_per_step, seq_len, vocab_size):
    rng = np.random.default_rng(0)
    count = steps * packs_per_step
    if kind == "answers":
        packs = [answers_to_a_prompt(seq_len, vocab_size, rng) for _ in range(count)]
    elif kind == "document":
        packs = [
            Packs.of(ids, ids, np.array([seq_len])) for ids in rng.integers(0, vocab_size, (count, seq_len), np.int32)
        ]
    else:
        packs = draw_packs(kind, count, seq_len, vocab_size, rng)
    return [packs[start : start + packs_per_step] for start in range(0, len(packs), packs_per_step)]


def count_tokens(step):
    return sum(len(pack.ids) for pack in step)
