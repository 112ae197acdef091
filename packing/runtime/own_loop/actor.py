"""The process of one Ray worker of `packing.Engine`.

It imports torch only once it knows its node's GPUs. Any library may start CUDA as it is imported, and from then on
CUDA_VISIBLE_DEVICES has no effect.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from packing.core.errors import PackingError, brief, whole_traceback
from packing.runtime.cluster import this_node
from packing.runtime.placement import Placement
from packing.runtime.ray_train.process_group import GPU_BACKEND
from packing.storage.credentials import Credentials
from packing.training.worker.context import COLLECTIVE_TIMEOUT, DriverLink, Log


class Seat(NamedTuple):
    """Where an actor runs."""

    node: str
    gpus: list[str]  # the one that Ray has given it, if any
    pid: int


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    refusal: PackingError | None = None  # an error that the user is meant to read
    failure: str | None = None  # any other, in one line
    traceback: str = ""
    messages: Sequence[str] = ()


class EngineActor:
    """One rank's process. One thread runs the driver's call, and another answers while it does."""

    def seat(self) -> Seat:
        return Seat(this_node(), [str(gpu) for gpu in ray.get_gpu_ids()], os.getpid())

    def free_address(self) -> str:
        host = ray.util.get_node_ip_address()
        is_ipv6 = ":" in host
        with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
            probe.bind((host, 0))
            port = probe.getsockname()[1]
        return f"tcp://[{host}]:{port}" if is_ipv6 else f"tcp://{host}:{port}"

    def join(
        self, address: str, rank: int, ranks: int, node_gpus: list[str], placement: Placement, credentials: Credentials
    ) -> None:
        """Join the process group at `address`. `node_gpus` are those of all workers on this node."""
        credentials.apply()
        own_gpus = self.seat().gpus
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)  # NCCL must see the other workers' GPUs
        import torch
        import torch.distributed as dist

        from packing.runtime.ray_train.worker import set_up_gpu
        from packing.training.own_loop.worker import Worker

        self._threads = placement.cpus_per_worker
        self._device = torch.device("cpu")
        if placement.use_gpu:
            self._device = set_up_gpu(lambda: torch.device("cuda", node_gpus.index(own_gpus[0])))
        backend = GPU_BACKEND if placement.use_gpu else "gloo"
        dist.init_process_group(backend, init_method=address, timeout=COLLECTIVE_TIMEOUT, world_size=ranks, rank=rank)
        self._link = _PolledLink(is_heard=rank == 0)
        self._worker = Worker(self._link, self._device)

    def run(self, method: str, *arguments: Any) -> Outcome:
        import torch

        torch.set_num_threads(self._threads)  # this and the device are the thread's own
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        try:
            outcome = Outcome(self._worker.run(method, *arguments))
        except PackingError as error:
            outcome = Outcome(refusal=error)
        except Exception as error:  # it may not survive pickling
            summary = f"{type(error).__name__}: {brief(error)} (on {socket.gethostname()})."
            outcome = Outcome(failure=summary, traceback=whole_traceback(error))
        _, messages = self._link.take_news()
        return replace(outcome, messages=messages)

    def take_news(self) -> tuple[bool, list[str]]:
        return self._link.take_news()


class _PolledLink(DriverLink):
    """Keeps what a worker has to tell until the driver asks."""

    def __init__(self, is_heard: bool) -> None:
        self._is_heard = is_heard
        self._had_heartbeat = False
        self._messages: list[str] = []

    @property
    def node_id(self) -> str:
        return this_node()

    def emit(self, event: object) -> None:
        if self._is_heard and isinstance(event, Log):
            self._messages.append(event.text)

    def heartbeat(self) -> None:
        self._had_heartbeat = True

    def take_news(self) -> tuple[bool, list[str]]:
        """Return whether there has been a heartbeat since the last time, and the new messages."""
        news = (self._had_heartbeat, self._messages)
        self._had_heartbeat = False
        self._messages = []
        return news
