"""Images before packing: which sources have any, and how many tokens each takes. Nothing is decoded for that."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError
from packing.core.image_spans import IMAGE_KEYS, Image
from packing.core.tokens import Documents, Problem, sums
from packing.formats.modifiers import IMAGES
from packing.formats.placeholders import MISMATCH, Measured
from packing.sources import image_files as files
from packing.sources.base import BadRow
from packing.storage.location import Location
from packing.stream.read.source import Source
from packing.tokenization.processor import Processor, takes_images

_PROBED_FILES, _PROBED_ROWS = 8, 256
_FILES_AT_ONCE = 16


def knowing_images(data: object, sources: Sequence[Source], model: Any) -> tuple[Source, ...]:  # TEMPORARY
    return detect_images(sources, model)


def detect_images(sources: Sequence[Source], model: Any) -> tuple[Source, ...]:
    """`model` is its config."""
    if not takes_images(model):
        for source in (each for each in sources if each.config.image_root):
            raise PackingError(f"The source '{source.name}' has an `image_root`, but the model takes no images.")
        return tuple(sources)
    return tuple(replace(each, images=each.images or _has_images(each)) for each in sources)


def _has_images(source: Source) -> bool:
    forms = {id(form): (file, form) for file, form in enumerate(source.formats)}.values()
    if not any(set(IMAGES) & set(form.kind.modifiers) for _, form in forms):
        return False
    if root := source.config.image_root:
        if not Location.of(root).exists():
            raise PackingError(f"The `image_root` of '{source.name}', {Location.of(root)}, does not exist.")
        return True
    for file, form in forms:
        schema = source.file(file).schema
        columns = [column for part, column in form.modifiers.items() if part in IMAGES]
        if any(name not in schema.names or not _is_scalar(schema.field(name).type) for name in columns):
            return True
    reading = replace(source, images=True)
    for file, group, _ in source.groups[:: -(-len(source.groups) // _PROBED_FILES)].tolist():
        rows = next(source.file(file).read(group, reading.columns(file)), None)
        if rows and any(reading.rows(file, rows.batch.slice(0, _PROBED_ROWS)).references()):
            return True
    return False


def _is_scalar(kind: pa.DataType) -> bool:
    return pa.types.is_primitive(kind) or kind == pa.null()


def measure(source: Source, file: int, batch: pa.RecordBatch, processor: Processor) -> Measured:
    """Each image that these rows name. A file is read here and again when it is decoded, and is not held meanwhile."""
    root = source.config.image_root
    folders = files.ImageFolders(
        source.file(file).location.parent, source.files.folder, Location.of(root) if root else None
    )

    def header(reference: files.Reference) -> Any:
        try:
            data = files.read(found := folders.find(reference))
            return found, files.key_of(data), files.size_of(data)
        except BadRow as bad:
            return naming(bad, reference)

    def measured(reference: files.Reference, found: Any) -> Image | Problem:
        try:
            return (
                found
                if isinstance(found, Problem)
                else replace(processor.measure(found[2]), file=found[0], key=found[1])
            )
        except BadRow as bad:
            return naming(bad, reference)

    references = list(dict.fromkeys(each for row in source.rows(file, batch).references() for each in row))
    with ThreadPoolExecutor(_FILES_AT_ONCE if not (folders.root or folders.source).is_local else 2) as pool:
        return dict(zip(references, map(measured, references, pool.map(header, references)), strict=True))


def naming(bad: BadRow, file: Any) -> Problem:
    """With the image's own path, if it has one."""
    name = "" if isinstance(file, bytes) or str(file).startswith("data:") else str(file)[-100:]
    detail = bad.problem.detail
    return (
        replace(bad.problem, detail=f"{name}: {detail}".strip(": "))
        if "decoded" in bad.problem.reason or not detail
        else bad.problem
    )


def without_stray_placeholders(documents: Documents, processor: Processor) -> Documents:
    """The model would give such a token the features of another document's image."""
    stray = (documents.ids == processor.token) & (documents.column(IMAGE_KEYS, np.int64) == 0)
    rows = np.flatnonzero(sums(stray, documents.offsets)).tolist()
    problem = Problem(MISMATCH, "it has a placeholder token, and no image")
    return documents.without(dict.fromkeys(rows, problem)) if rows else documents
