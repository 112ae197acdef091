"""A process group for a Ray that lives on loopback, where torch's own store would listen on every address."""

import datetime
import os
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

GPU_BACKEND = "nccl"


def torch_config(gpu: bool, timeout_s: int) -> Any:
    backend = GPU_BACKEND if gpu else "gloo"
    if all(node["NodeManagerAddress"].startswith("127.") for node in ray.nodes()):
        return _LoopbackConfig(backend, timeout_s)
    from ray.train.torch import TorchConfig

    return TorchConfig(backend=backend, timeout_s=timeout_s)


@dataclass
class _LoopbackConfig(BackendConfig):
    """Not a TorchConfig, which would have Ray Train's controller spend seconds importing torch."""

    backend: str
    timeout_s: int

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True
    folder = ""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        self.folder = tempfile.mkdtemp(dir=ray._private.worker._global_node.get_session_dir_path())
        worker_group.execute(
            _join, backend_config.backend, os.path.join(self.folder, "store"), backend_config.timeout_s
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _join(backend: str, store: str, timeout_s: int) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{store}",
        datetime.timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
