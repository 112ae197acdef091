"""Images before packing: which sources have any, and how many tokens each image takes. Nothing is decoded for that."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from packing.core.columns import IMAGE_KEYS
from packing.core.documents import Documents
from packing.core.errors import PackingError
from packing.core.image_spans import Image
from packing.core.problems import Problem
from packing.core.ragged import sums
from packing.formats.chat.placeholders import MISMATCH, Measured
from packing.formats.modifiers import IMAGES
from packing.sources import image_files
from packing.sources.records import BadRow
from packing.storage.location import Location
from packing.stream.read.source import Source
from packing.tokenization.processor import Processor, takes_images

_PROBED_GROUPS = 8  # of a source whose columns do not show whether it has images
_PROBED_ROWS = 256  # of each of those groups
_REMOTE_FILES_AT_ONCE = 16
_LOCAL_FILES_AT_ONCE = 2
_PATH_CHARS = 100  # of an image's path, in a message


def detect_images(sources: Sequence[Source], model_config: object) -> tuple[Source, ...]:
    """Set `images` on each source that has any, if the model takes images."""
    if takes_images(model_config):
        return tuple(replace(source, images=source.images or _has_images(source)) for source in sources)
    for source in sources:
        if source.config.image_root:
            raise PackingError(f"The source '{source.name}' has an `image_root`, but the model takes no images.")
    return tuple(sources)


def expect_images(source: Source) -> Source:
    """For a model that takes images, make the source refuse those that it would not read.

    A table is refused here, by its columns. Rows of JSON and a row function's are refused as they are read.
    """
    files = {id(file_format): file for file, file_format in enumerate(source.formats)}.values()
    for file in files:
        file_format = source.formats[file]
        if source.function or source.file(file).holds_json or set(IMAGES) & file_format.modifiers.keys():
            continue
        for column in source.file(file).schema:
            if file_format.is_unread_image(column.name) and not _is_scalar(column.type) and not source.images:
                raise PackingError(f"{source.file(file).location}: {file_format.unread_image_problem(column.name)}.")
    return source.with_formats(expects_images=True)


def _has_images(source: Source) -> bool:
    # Shards that are alike share one `FileFormat`, so one file stands for each.
    files = {id(file_format): file for file, file_format in enumerate(source.formats)}.values()
    if not any(set(IMAGES) & set(source.formats[file].kind.modifiers) for file in files):
        return False

    if root := source.config.image_root:
        if not Location.of(root).exists():
            raise PackingError(f"The `image_root` of '{source.name}', {Location.of(root)}, does not exist.")
        return True

    for file in files:
        schema = source.file(file).schema
        for part, column in source.formats[file].modifiers.items():
            # A column of numbers or flags only shares the name. The keys of JSON rows are not in the schema.
            if part in IMAGES and (column not in schema.names or not _is_scalar(schema.field(column).type)):
                return True

    # The images may be parts of the messages, which only the rows themselves show.
    with_images = replace(source, images=True)
    stride = -(-len(source.groups) // _PROBED_GROUPS)
    for file, group, _ in source.groups[::stride].tolist():
        rows = next(source.file(file).read(group, with_images.columns(file)), None)
        if rows and any(with_images.rows(file, rows.batch.slice(0, _PROBED_ROWS)).image_references()):
            return True
    return False


def _is_scalar(arrow_type: pa.DataType) -> bool:
    return pa.types.is_primitive(arrow_type) or arrow_type == pa.null()


@dataclass(frozen=True)
class _Header:
    """What an image's file shows without being decoded."""

    file: bytes | Location
    key: int
    size: tuple[int, int]


def measure_images(source: Source, file: int, batch: pa.RecordBatch, processor: Processor) -> Measured:
    """Measure each image that these rows name.

    An image's file is read here, and again when it is decoded. It is not held in between.
    """
    root = Location.of(source.config.image_root) if source.config.image_root else None
    folders = image_files.ImageFolders(source.file(file).location.parent, source.files.folder, root)

    def read_header(reference: image_files.Reference) -> _Header | Problem:
        try:
            image_file = folders.find(reference)
            data = image_files.read(image_file)
            return _Header(image_file, image_files.key_of(data), image_files.size_of(data))
        except BadRow as bad:
            return name_image_in(bad.problem, reference)

    def measure(reference: image_files.Reference, header: _Header | Problem) -> Image | Problem:
        if isinstance(header, Problem):
            return header
        try:
            return replace(processor.measure(header.size), file=header.file, key=header.key)
        except BadRow as bad:
            return name_image_in(bad.problem, reference)

    references_by_row = source.rows(file, batch).image_references()
    references = list(dict.fromkeys(reference for row in references_by_row for reference in row))
    is_local = (root or source.files.folder).is_local
    with ThreadPoolExecutor(_LOCAL_FILES_AT_ONCE if is_local else _REMOTE_FILES_AT_ONCE) as pool:
        headers = zip(references, pool.map(read_header, references), strict=True)
        return {reference: measure(reference, header) for reference, header in headers}


def name_image_in(problem: Problem, file: bytes | str | Location) -> Problem:
    """Put the image's path, if it has one, into the detail of a problem that does not name it already."""
    if problem.detail and "decoded" not in problem.reason:
        return problem
    is_inline = isinstance(file, bytes) or str(file).startswith("data:")
    path = "" if is_inline else str(file)[-_PATH_CHARS:]
    return replace(problem, detail=f"{path}: {problem.detail}".strip(": "))


def refuse_stray_placeholders(documents: Documents, processor: Processor) -> Documents:
    """Make each row bad that has a placeholder token with no image.

    The model would give such a token the features of another document's image.
    """
    is_stray = (documents.ids == processor.token) & (documents.column(IMAGE_KEYS) == 0)
    rows = np.flatnonzero(sums(is_stray, documents.row_offsets)).tolist()
    return documents.mark_bad(dict.fromkeys(rows, Problem(MISMATCH, "it has a placeholder token, and no image")))
