"""How Ray Train sets up torch's process group among the workers."""

import datetime
import os
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from packing.runtime import compat

GPU_BACKEND = "nccl"


def make_backend_config(use_gpu: bool, timeout_s: int) -> BackendConfig:
    """Return Ray's `TorchConfig`, or on a cluster that lies on loopback an equivalent that opens no other port."""
    backend = GPU_BACKEND if use_gpu else "gloo"
    if is_on_loopback():
        return _LoopbackConfig(backend, timeout_s)
    from ray.train.torch import TorchConfig  # it loads torch

    return TorchConfig(backend=backend, timeout_s=timeout_s)


def is_on_loopback() -> bool:
    return all(node["NodeManagerAddress"].startswith("127.") for node in ray.nodes())


@dataclass
class _LoopbackConfig(BackendConfig):
    """Has the workers meet through a file. The store of `TorchConfig` would listen on every address."""

    backend: str
    timeout_s: int

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True  # as with `TorchConfig`: NCCL must see the other workers' GPUs
    folder = ""

    def on_start(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        self.folder = tempfile.mkdtemp(dir=compat.session_folder())
        store_file = os.path.join(self.folder, "store")
        worker_group.execute(_join_process_group, backend_config.backend, store_file, backend_config.timeout_s)

    def on_shutdown(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _join_process_group(backend: str, store_file: str, timeout_s: int) -> None:
    import torch.distributed as dist  # only workers run this. Ray Train's controller has no use for torch.

    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        init_method=f"file://{store_file}",
        timeout=datetime.timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
