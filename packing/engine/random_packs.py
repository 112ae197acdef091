"""Micro-batches of random tokens, for the warm-up and the planner."""

import math
from collections.abc import Sequence

import numpy as np

from packing.core.image_spans import ImageSetup
from packing.core.ragged import offsets_of
from packing.core.tokens import IGNORE, Packs
from packing.engine.settings import EngineSettings
from packing.model.attention.tree_layout import MOST_KEYS_PER_TOKEN, MOST_SEGMENTS
from packing.model.isolation.trees.scan_plan import USUAL_CHUNK
from packing.model.isolation.vision_check import pack_with_images

_SHORT_DOCUMENT = 16


def random_packs(lengths: Sequence[int], vocab_size: int) -> Packs:
    """Make one micro-batch, in which every token that can be a target is one."""
    sizes = np.array(lengths, np.int64)
    ids = np.random.default_rng(0).integers(0, vocab_size, sizes.sum(), np.int32)
    labels = ids.copy()
    labels[offsets_of(sizes)[:-1]] = IGNORE
    return Packs.of(ids, labels, sizes)


def random_branches(prefix: int, branch: int, count: int, vocab_size: int) -> Packs:
    """Make one micro-batch of `count` documents that have `prefix` tokens in common, and then `branch` of their own."""
    packs = random_packs([prefix + branch] * count, vocab_size)
    for column in (packs.ids, packs.labels):
        documents = column.reshape(count, -1)
        documents[:, :prefix] = documents[0, :prefix]
    return packs


def fullest_step(settings: EngineSettings, ranks: int, vocab_size: int = 2) -> list[Packs]:
    """Make a rank's micro-batches as large as they can be. If the data has images, they are full of images."""
    rank_packs = settings.packs_per_rank(ranks)
    most_rank_tokens = rank_packs * settings.limits.pack_tokens(settings.seq_len)
    tokens = min(most_rank_tokens, settings.most_pass_tokens)
    full_documents, rest = divmod(tokens, settings.seq_len)
    lengths = [settings.seq_len] * full_documents
    if rest:
        lengths.append(rest)
    packs = random_packs(lengths, vocab_size)
    if settings.images:
        packs = _filled_with_images(packs, settings.images)
    # Any later micro-batch runs beside the gradients of the first, and so takes more memory.
    least_count = 2 if most_rank_tokens > settings.micro_batch_tokens else 1
    return [packs] * max(math.ceil(rank_packs * settings.seq_len / tokens), least_count)


def crowded_micro_batches(tokens: int, seq_len: int, sharing: bool, vocab_size: int) -> list[Packs]:
    """Make the micro-batches of this size on which attention takes the most memory.

    One has very short documents. The other is the largest single call that tree_layout.py allows: all the tokens, in
    the most segments. With `sharing` those are branches of one prefix, so that the call has the most keys too.
    That prefix is too short to become a stem, and a call of stems is held to less memory than this one takes.
    """
    short = min(_SHORT_DOCUMENT, seq_len)
    prefix_copies = MOST_KEYS_PER_TOKEN - 1 if sharing else 0
    branch = max(min(math.ceil(tokens / MOST_SEGMENTS), seq_len // (1 + prefix_copies)), 1)
    prefix = prefix_copies * branch
    return [
        random_packs([short] * (tokens // short), vocab_size),
        random_branches(prefix, branch, max((tokens - prefix) // branch, 1), vocab_size),
    ]


def forked_micro_batch(tokens: int, seq_len: int, vocab_size: int) -> Packs:
    """Make a micro-batch that computes this many tokens, on which scans keep as many activations as on any tree.

    Each branch is a token longer than a chunk, so it is padded to twice its length.
    """
    length = max(min(USUAL_CHUNK + 1, seq_len // 2, tokens // 2), 1)
    return random_branches(prefix=length, branch=length, count=max(tokens // length - 1, 1), vocab_size=vocab_size)


def _filled_with_images(packs: Packs, setup: ImageSetup) -> Packs:
    """Replace most of each document by as many images as fit, with a text token before each."""
    image = setup.samples[0]
    text_ids = np.where(packs.ids == setup.token, 0, packs.ids)
    documents = []
    for ids in np.split(text_ids, packs.offsets[1:-1]):
        count = (len(ids) - 1) // (image.tokens + 1)
        parts = [part for number in range(count) for part in (ids[number : number + 1], image)]
        documents.append([*parts, ids[count * (image.tokens + 1) :]])
    return pack_with_images(documents, setup.token)
