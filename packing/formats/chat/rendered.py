"""A chat or a text that is ready to be tokenized, with the stretches that are trained on."""

from dataclasses import dataclass, replace

import numpy as np

from packing.core.image_spans import Image
from packing.core.ragged import offsets_of
from packing.sources.image_files import Reference

Span = tuple[int, int]  # the start and the stop of a stretch of text, in characters


@dataclass(frozen=True)
class Rendered:
    """The text of one segment."""

    text: str
    turns: list[Span]  # the turns that are trained on, each with its end token
    weighted: tuple[tuple[Span, float], ...] = ()  # the stretches whose targets do not weigh 1, with their weights
    plain: bool = False  # no template wrote it, so it gets the tokenizer's own special tokens and an EOS
    omitted: tuple[str, ...] = ()  # what was to be learnt, and is not in the text
    written: str | None = None  # the template's own text, if reasoning has been put back into it
    closing: Span | None = None  # among `turns`, an EOS that is there only because the chat ends
    images: tuple[Reference, ...] = ()  # one for each of the processor's marks in the text

    def expand_images(self, mark: str, images: list[Image]) -> "Rendered":
        """Put the processor's text for each image in place of its `mark`. That text has no loss."""
        pieces = self.text.split(mark)
        mark_starts = offsets_of(np.array([len(piece) + len(mark) for piece in pieces]))[1:-1] - len(mark)
        growth = offsets_of(np.array([len(image.text) - len(mark) for image in images]))  # by the first i images

        def move(span: Span) -> Span:
            start, stop = (span + growth[np.searchsorted(mark_starts, span)]).tolist()
            return start, stop

        weighted = [(move(span), weight) for span, weight in self.weighted]
        weighted += [(move((start, start + len(mark))), 0.0) for start in mark_starts.tolist()]
        text = pieces[0] + "".join(image.text + piece for image, piece in zip(images, pieces[1:], strict=True))
        return replace(self, text=text, turns=[move(span) for span in self.turns], weighted=tuple(weighted))
