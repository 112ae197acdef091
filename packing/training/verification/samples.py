"""Choosing the documents that `verify` compares, from the first packs of the user's data.

Each function returns one pack with no column but its labels and images, so that every target weighs the same.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from packing.core.columns import IMAGE_KEYS
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs
from packing.stream.pack.decoding import with_pixels
from packing.tokenization.processor import Processor

_PACKS_OF_ONE_DOCUMENT = 3  # how many are joined, where no pack has several documents
_MOST_SHORTENED_DOCUMENTS = 4
_BRANCH_TOKENS = 48


@dataclass(frozen=True)
class _Document:
    ids: np.ndarray
    labels: np.ndarray

    @property
    def has_targets(self) -> bool:
        return bool((self.labels != IGNORE).any())

    def shorten(self, length: int) -> "_Document":
        """Keep `length` tokens around the first target. So a text loses its end, and a long prompt its beginning."""
        first_target = int((self.labels != IGNORE).argmax())
        start = max(0, first_target - length // 2)
        stop = start + length
        return _Document(self.ids[start:stop], np.append(IGNORE, self.labels[start + 1 : stop]))


@dataclass(frozen=True)
class TextSample:
    pack: Packs
    shortened: bool  # its documents were cut to fit


def choose_text_sample(packs: Packs, budget: int) -> TextSample:
    """Take the pack that has the most documents, and at least two of them in about `budget` tokens."""
    document_counts = np.diff(packs.bounds)
    most_first = np.argsort(-document_counts, kind="stable")
    pack_count = 1 if document_counts[most_first[0]] > 1 else _PACKS_OF_ONE_DOCUMENT
    chosen = packs.take(most_first[:pack_count])
    documents = _split_documents(chosen)

    fitting = documents[: int(np.searchsorted(chosen.offsets, budget, side="right")) - 1]
    if len(fitting) >= 2 and any(document.has_targets for document in fitting):
        return TextSample(_join_documents(fitting), shortened=False)

    documents = [document for document in documents if document.has_targets][:_MOST_SHORTENED_DOCUMENTS]
    if len(documents) < 2:
        raise PackingError("Verifying needs two documents that have targets, and the data's first packs have fewer.")
    kept_share = min(1, budget / sum(len(document.ids) for document in documents))
    shortened = [document.shorten(max(2, int(len(document.ids) * kept_share))) for document in documents]
    return TextSample(_join_documents(shortened), shortened=True)


def make_branching_pack(pack: Packs) -> Packs:
    """Make documents that share prefixes, from the ends of the pack's first and last documents.

    They are a document, a branch off its first half, that half alone, and a copy of the document.
    """
    documents = _split_documents(pack)
    first = documents[0].ids[-_BRANCH_TOKENS:]
    last = documents[-1].ids[-_BRANCH_TOKENS:]
    prefix = first[: (len(first) + 1) // 2]
    branch = np.append(prefix, last[len(last) // 2 :])
    return _join_documents([_Document(ids, np.append(IGNORE, ids[1:])) for ids in (first, branch, prefix, first)])


def choose_image_sample(packs: Packs, budget: int, processor: Processor) -> Packs | None:
    """Take the shortest documents that have images, whole and decoded: two, and more if they fit in `budget` tokens."""
    with_images = np.flatnonzero(packs.image_counts)
    if not len(with_images):
        return None
    shortest_first = with_images[np.argsort(packs.lengths[with_images], kind="stable")]
    fitting = int(np.searchsorted(packs.lengths[shortest_first].cumsum(), budget, side="right"))
    one_pack_for_each_document = replace(packs, bounds=np.arange(len(packs.lengths) + 1))
    chosen = with_pixels(one_pack_for_each_document.take(shortest_first[: max(2, fitting)]), processor)
    pack = Packs.of(chosen.ids, chosen.labels, chosen.lengths)
    return pack.with_columns({IMAGE_KEYS: chosen.column(IMAGE_KEYS)}).with_images(chosen.images)


def _split_documents(packs: Packs) -> list[_Document]:
    spans = pairwise(packs.offsets.tolist())
    return [_Document(packs.ids[start:stop], packs.labels[start:stop]) for start, stop in spans]


def _join_documents(documents: list[_Document]) -> Packs:
    ids = np.concatenate([document.ids for document in documents])
    labels = np.concatenate([document.labels for document in documents])
    return Packs.of(ids, labels, np.array([len(document.ids) for document in documents]))
