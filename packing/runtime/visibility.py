"""Finding local paths that other nodes cannot see, before something fails on them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from packing.core.errors import PackingError
from packing.runtime.cluster import this_node
from packing.storage.location import Location, writing_to
from packing.stream.spec import StreamSpec

_SHARE_IT = "Put it on a filesystem that every node mounts at that path, or in object storage, such as s3://"


@dataclass(frozen=True)
class Needed:
    path: str
    what: str
    advice: str = _SHARE_IT


def data_paths(spec: StreamSpec) -> list[Needed]:
    needed = []
    for source in spec.sources:
        for file in (source.files[0], source.files[-1]):
            if file.stored_at != file.location:
                advice = "Set data.cache_dir to a place that every node can see"
                place = Needed(file.stored_at.key, f"the parquet copy of {file.location}", advice)
            else:
                place = Needed(file.location.key, f"the source '{source.name}'")
            needed += [place] * file.stored_at.is_local
        if (root := source.config.image_root) and "://" not in root:
            needed.append(Needed(root, f"the `image_root` of '{source.name}'"))
    return needed


@contextmanager
def marked(folder: Location, what: str) -> Iterator[list[Needed]]:
    """Another node may have a folder of the same name, so look for a file that only this one holds."""
    if not folder.is_local:
        yield []
        return
    mark = folder / f".{uuid.uuid4().hex}.partial"
    with writing_to(folder):
        mark.write("")
    try:
        yield [Needed(mark.key, f"{what} {folder}")]
    finally:
        mark.delete()


class Visibility:
    """Asks each node once, also those that join later."""

    def __init__(self, needed: list[Needed]) -> None:
        self.needed, self.seen = needed, {this_node()}
        self.asked: dict[Any, str] = {}

    def check(self, wait_s: float = 0) -> None:
        for node in ray.nodes() if self.needed else ():
            if node["Alive"] and node["NodeID"] not in self.seen:
                self.seen.add(node["NodeID"])
                look = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node["NodeID"]})(
                    _missing
                )
                self.asked[look.remote(self.needed)] = node["NodeManagerHostname"]
        for answer in ray.wait(list(self.asked), num_returns=len(self.asked), timeout=wait_s)[0] if self.asked else ():
            host = self.asked.pop(answer)
            try:
                missing = ray.get(answer)
            except ray.exceptions.RayError:  # the node has gone again
                continue
            if missing:
                raise PackingError(f"The node {host} cannot see {missing.what}. {missing.advice}.")


def _missing(needed: list[Needed]) -> Needed | None:
    for each in needed:
        if os.path.isdir(folder := os.path.dirname(each.path)) and not os.path.exists(each.path):
            os.listdir(folder)  # makes NFS look again
    return next((each for each in needed if not os.path.exists(each.path)), None)


def refuse_job_folder(folder: Location, key: str) -> None:
    if folder.is_local and "/runtime_resources/working_dir_files/" in folder.key:
        raise PackingError(
            f"{key} is a relative path, so it lies in the job's uploaded folder, which Ray deletes after the job. "
            "Give an absolute path that every node can see, or a URI."
        )
