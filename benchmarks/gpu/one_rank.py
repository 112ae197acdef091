"""Calling a function as the only rank of a process group, in a process that nothing has used before."""

import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch.distributed as dist

from packing.engine.allocator import use_expandable_segments


class FreshRanks:
    """Gives each call on a GPU a new process, since a profiler or a memory limit would bear on the calls after it.

    The next process imports `module` while the last one works. On a CPU, calls stay in this process.
    """

    def __init__(self, device, module):
        self.device = device
        self.module = module
        self.upcoming = self._start_process() if device.type == "cuda" else None

    def call(self, function, *arguments):
        """Return `function(device, *arguments)`."""
        if self.upcoming is None:
            return _call_as_one_rank(function, self.device, *arguments)
        with self.upcoming as process:
            self.upcoming = self._start_process()
            return process.submit(_call_as_one_rank, function, self.device, *arguments).result()

    def _start_process(self):
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        process.submit(_import, self.module)
        return process


def _import(module):
    importlib.import_module(module)


def _call_as_one_rank(function, device, *arguments):
    use_expandable_segments(device)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        try:
            return function(device, *arguments)
        finally:
            dist.destroy_process_group()
