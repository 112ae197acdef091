"""From chunks of rows to documents that know where they came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packing.config import DataConfig
from packing.data.chunks import Chunk
from packing.data.documents import Documents
from packing.data.encoder import Encoder
from packing.data.overlong import kept_lengths
from packing.data.packs import ORIGIN
from packing.data.source import Source
from packing.data.text_rows import strings, text_documents
from packing.data.token_rows import token_documents
from packing.errors import PackingError


@dataclass(frozen=True)
class Tokenized:
    documents: Documents
    origins: np.ndarray  # ORIGIN, for each document
    kept: np.ndarray  # how many of each document's tokens are packed


class RowTokenizer:
    """Applies the row formats, and the policies for bad and long rows."""

    def __init__(self, config: DataConfig, sources: Sequence[Source], encoder: Encoder) -> None:
        self.config, self.sources, self.encoder = config, sources, encoder

    def __call__(self, chunks: Sequence[Chunk]) -> Tokenized:
        documents = Documents.join([self._kept_documents(chunk) for chunk in chunks])
        origins = np.zeros(len(documents), ORIGIN)
        done = 0
        for chunk in chunks:
            part = origins[done : done + len(chunk.kept)]
            part["source"], part["file"], part["row"] = (
                chunk.source,
                chunk.file,
                chunk.rows.numbers[chunk.kept],
            )
            done += len(part)
        self._enforce(documents, origins)
        return Tokenized(documents, origins, kept_lengths(documents, self.config.seq_len, self.config.overlong))

    def where(self, origin: np.void) -> str:
        return self.sources[origin["source"]].files[origin["file"]].where(int(origin["row"]))

    def texts(self, chunk: Chunk) -> list[str]:
        """What the encoder would be given for the chunk's rows."""
        found = self.sources[chunk.source].formats[chunk.file]
        return strings(chunk.rows.batch[found.columns["text"]], "")[0] if found.name == "text" else []

    def _kept_documents(self, chunk: Chunk) -> Documents:
        found = self.sources[chunk.source].formats[chunk.file]
        batch = chunk.rows.batch
        if len(chunk.kept) < len(batch):
            batch = batch.take(chunk.kept)
        if found.name == "tokens":
            return token_documents(batch, found.columns, self.encoder.tokenizer.vocab_size)
        if self.encoder.tokenizer.eos is None:
            raise PackingError(
                "The tokenizer has no EOS token to end documents with. Set model.tokenizer to one that has."
            )
        return text_documents(batch[found.columns["text"]], found.columns["text"], self.encoder)

    def _enforce(self, documents: Documents, origins: np.ndarray) -> None:
        def first(rows: Sequence[int]) -> int:
            return min(rows, key=lambda row: origins[row].item())

        if documents.problems and self.config.bad_rows == "error":
            row = first(list(documents.problems))
            raise PackingError(
                f"{self.where(origins[row])}: {documents.problems[row]}. Mend the row, or set data.bad_rows=skip."
            )
        too_long = np.flatnonzero(documents.lengths > self.config.seq_len).tolist()
        if too_long and self.config.overlong == "error":
            row = first(too_long)
            raise PackingError(
                f"{self.where(origins[row])}: {documents.lengths[row]:,} tokens do not fit data.seq_len="
                f"{self.config.seq_len}. Raise it, or set data.overlong to split, truncate or drop."
            )
        vocab_size = self.encoder.tokenizer.vocab_size
        if len(documents.ids) and documents.ids.max() >= vocab_size:
            token = int(documents.ids.argmax())
            row = int(np.searchsorted(documents.offsets, token, side="right")) - 1
            raise PackingError(
                f"{self.where(origins[row])}: the tokenizer gives the id {documents.ids[token]}, outside the "
                f"model's vocabulary of {vocab_size}. Check that model.tokenizer belongs to model.name."
            )
