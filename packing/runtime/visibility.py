"""Finding local paths that other nodes cannot see, before something fails on them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray

from packing.core.errors import PackingError
from packing.runtime.cluster import select_node, this_node
from packing.storage.location import Location, writing_to
from packing.stream.spec import StreamSpec

FIRST_CHECK_WAIT_S = 30  # for the nodes that are up when a job starts
_ADVICE_TO_SHARE = "Put it on a filesystem that every node mounts at that path, or in object storage, such as s3://"


@dataclass(frozen=True)
class SharedPath:
    """A local path that every node must be able to see. The other fields are for the error if one cannot."""

    path: str
    description: str
    advice: str = _ADVICE_TO_SHARE


def list_data_paths(spec: StreamSpec) -> list[SharedPath]:
    """List the local paths that a stream is read from. A source's first and last files stand for all of them."""
    paths = []
    for source in spec.sources:
        for file in (source.files[0], source.files[-1]):
            if not file.stored_at.is_local:
                continue
            if file.stored_at == file.location:
                paths.append(SharedPath(file.location.key, f"the source '{source.name}'"))
            else:
                advice = "Set data.cache_dir to a place that every node can see"
                paths.append(SharedPath(file.stored_at.key, f"the parquet copy of {file.location}", advice))
        image_root = source.config.image_root
        if image_root and "://" not in image_root:
            paths.append(SharedPath(image_root, f"the `image_root` of '{source.name}'"))
    return paths


@contextmanager
def marking_folder(folder: Location, setting: str) -> Iterator[list[SharedPath]]:
    """Keep a marker file in a local folder for the length of a `with` block, and yield it as the path to look for.

    Another node may have a folder of the same name, so finding the folder itself would prove nothing.
    `setting` is the config key or option that named the folder.
    """
    if not folder.is_local:
        yield []
        return
    marker = folder / f".{uuid.uuid4().hex}.partial"
    with writing_to(folder):
        marker.write("")
    try:
        yield [SharedPath(marker.key, f"{setting} {folder}")]
    finally:
        marker.delete()


class VisibilityCheck:
    """Asks each of the other nodes once whether it can see some paths, also the nodes that join later."""

    def __init__(self, paths: list[SharedPath]) -> None:
        self.paths = paths
        self.asked_nodes = {this_node()}
        self.pending_hosts: dict[ray.ObjectRef, str] = {}  # by the answer that is awaited

    def poll(self, wait_s: float = 0) -> None:
        """Ask the nodes that are new, and raise if an answer that is there within `wait_s` says a path is missing."""
        if not self.paths:
            return
        self._ask_new_nodes()
        if not self.pending_hosts:
            return
        answers, _ = ray.wait(list(self.pending_hosts), num_returns=len(self.pending_hosts), timeout=wait_s)
        for answer in answers:
            host = self.pending_hosts.pop(answer)
            try:
                missing = ray.get(answer)
            except ray.exceptions.RayError:  # the node has gone again
                continue
            if missing:
                raise PackingError(f"The node {host} cannot see {missing.description}. {missing.advice}.")

    def _ask_new_nodes(self) -> None:
        for node in ray.nodes():
            if node["Alive"] and node["NodeID"] not in self.asked_nodes:
                self.asked_nodes.add(node["NodeID"])
                task = ray.remote(num_cpus=0, max_retries=0, label_selector=select_node(node["NodeID"]))(_find_missing)
                self.pending_hosts[task.remote(self.paths)] = node["NodeManagerHostname"]


def _find_missing(paths: list[SharedPath]) -> SharedPath | None:
    """Return the first of the paths that does not exist on this node, if any."""
    for shared in paths:
        folder = os.path.dirname(shared.path)
        if os.path.isdir(folder) and not os.path.exists(shared.path):
            os.listdir(folder)  # NFS remembers that a file was missing, until its folder is listed
        if not os.path.exists(shared.path):
            return shared
    return None


def refuse_job_folder(folder: Location, setting: str) -> None:
    """Raise if an output folder lies in the copy of the working directory that `ray job submit` has uploaded."""
    if folder.is_local and "/runtime_resources/working_dir_files/" in folder.key:
        raise PackingError(
            f"{setting} is a relative path, so it lies in the job's uploaded folder, which Ray deletes after the job. "
            "Give an absolute path that every node can see, or a URI."
        )
