"""From a batch of rows in any format to one document for each."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from packing.config import DataConfig
from packing.data.documents import Documents, Problem
from packing.data.encoder import Encoder
from packing.data.formats import PARTS
from packing.data.prompt_rows import PromptRows, Templates
from packing.data.records import BadRow, Record, parse_json, parts_of
from packing.data.source import Source
from packing.data.text_rows import strings, text_documents
from packing.data.token_rows import token_documents


class RowDocuments:
    def __init__(self, config: DataConfig, encoder: Encoder, templates: Templates) -> None:
        self.encoder, self.prompts = encoder, PromptRows(config, encoder, templates)

    def __call__(self, source: Source, file: int, batch: pa.RecordBatch) -> Documents:
        found = source.formats[file]
        columnar = not source.files[file].holds_json and source.function is None
        if found.name == "text":
            return text_documents(*self.texts(source, file, batch), self.encoder)
        if found.name not in ("tokens", "packed"):
            return self.prompts.documents(found.name, self.rows(source, file, batch))
        if columnar:
            return token_documents(batch, found.columns, self.encoder.tokenizer.vocab_size)
        batch, problems = _token_batch(self.rows(source, file, batch), found.columns)
        documents = token_documents(batch, found.columns, self.encoder.tokenizer.vocab_size)
        return replace(documents, problems=documents.problems | problems)

    def texts(self, source: Source, file: int, batch: pa.RecordBatch) -> tuple[list[str], dict[int, Problem]]:
        column = source.formats[file].columns["text"]
        if not source.files[file].holds_json and source.function is None:
            return strings(batch[column], column)
        texts, problems = [], {}
        for index, row in enumerate(self.rows(source, file, batch)):
            if not isinstance(row, Problem) and not isinstance(row["text"], str):
                row = Problem(f"'{column}' is not text", type(row["text"]).__name__)
            if isinstance(row, Problem):
                problems[index] = row
            texts.append("" if isinstance(row, Problem) else row["text"])
        return texts, problems

    def rows(self, source: Source, file: int, batch: pa.RecordBatch) -> list[Record | Problem]:
        """Each row by part, with every part that its format needs."""
        found = source.formats[file]
        needed, usable = PARTS[found.name]

        def by_part(record: Record | Problem) -> Record | Problem:
            if isinstance(record, Problem):
                return record
            row = parts_of(record, found.columns, needed + usable)
            for part in needed:
                if part not in row:
                    return Problem(f"'{found.columns[part]}' is null or missing")
            return row

        return [by_part(record) for record in source.records(file, batch)]


def _token_batch(rows: list[Record | Problem], columns: dict[str, str]) -> tuple[pa.RecordBatch, dict[int, Problem]]:
    problems: dict[int, Problem] = {}
    lists: dict[str, list[np.ndarray | None]] = {part: [None] * len(rows) for part in columns}
    for index, row in enumerate(rows):
        try:
            if isinstance(row, Problem):
                raise BadRow(row.reason, row.detail)
            ids = _integers(row["input_ids"], columns["input_ids"])
            given = {"labels": ids, "attention_mask": np.ones_like(ids)} | row | {"input_ids": ids}
            for part, array in {part: _integers(given[part], column) for part, column in columns.items()}.items():
                lists[part][index] = array
        except BadRow as bad:
            problems[index] = bad.problem
    arrays = {columns[part]: pa.array(values, pa.large_list(pa.int64())) for part, values in lists.items()}
    return pa.record_batch(arrays), problems


def _integers(value: object, column: str) -> np.ndarray:
    try:
        array = np.asarray(parse_json(value, f"'{column}'") if isinstance(value, str) else value)
        if array.ndim == 1 and (array.dtype.kind in "iub" or not len(array)):
            return array.astype(np.int64)
    except ValueError:
        pass
    raise BadRow(f"'{column}' is not a list of integers")
