"""The real training loop on several gloo ranks, without Ray.

Every rank is a new fork of one server, which has done the slow imports already (`preload.py`). So a rank starts in
milliseconds, and whatever a test does to it (a monkeypatch, a compiled graph, a seed, a hang) ends with it.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import threading
import time
import traceback
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from packing.api.load_config import load_config
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.metrics_log import read_metrics
from packing.checkpoint.run_folder import write_run_files
from packing.checkpoint.tensor_store import TensorStore
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.stream.batching.steps import split_step
from packing.stream.local import steps_from
from packing.training import loop
from packing.training.job.start import make_job, open_run_sources
from packing.training.worker.context import Log, WorkerContext

RANKS_TIMEOUT_S = 300  # below pytest's own, so that the error can name the ranks that hang

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.training.preload"])
# The server starts during whichever test needs it first, and must not keep that test's variables or directory.
_SERVER_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])),
    "CUDA_VISIBLE_DEVICES": "",
}


def on_ranks(ranks, function, timeout_s=RANKS_TIMEOUT_S):
    """Call `function` on each rank of a new process group, and return the results in the order of the ranks.

    The ranks have the caller's environment variables and working directory. The first error of any rank is raised:
    a `PackingError` as it is, and any other as a `RuntimeError` with its traceback.
    """
    _start_server()
    pickled_function = cloudpickle.dumps(function)
    processes = []
    receivers = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                receiver, sender = _FORKS.Pipe(duplex=False)
                arguments = (pickled_function, rank, ranks, f"{folder}/store", dict(os.environ), sender)
                process = _FORKS.Process(target=_serve_as_rank, args=arguments)
                process.start()
                processes.append(process)
                receivers.append(receiver)
                sender.close()  # now the rank's death closes the pipe
            return _receive_results(receivers, timeout_s)
        finally:
            for process in processes:
                process.kill()
            for process, receiver in zip(processes, receivers, strict=True):
                process.join()
                receiver.close()


def patch_rank(owner, name, value):
    """Replace an attribute for the rest of a rank's life. Unlike an assignment, it fails if the name has gone."""
    pytest.MonkeyPatch().setattr(owner, name, value)


def in_fork(function):
    """Call `function` in a process of its own that has no process group, and return its result."""

    def without_a_process_group():
        dist.destroy_process_group()
        return function()

    (result,) = on_ranks(1, without_a_process_group)
    return result


def _start_server():
    """Start the fork server, unless it is running. It ends by itself when this process does."""
    environment = dict(os.environ)
    _replace_environment(_SERVER_ENVIRONMENT)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        _replace_environment(environment)


def _replace_environment(variables):
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _receive_results(receivers, timeout_s):
    deadline = time.monotonic() + timeout_s
    waiting = {receiver: rank for rank, receiver in enumerate(receivers)}
    results = [None] * len(receivers)
    while waiting:
        ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
        if not ready:
            raise TimeoutError(f"Ranks {sorted(waiting.values())} did not finish in {timeout_s} s.")
        for receiver in ready:
            rank = waiting.pop(receiver)
            try:
                result = cloudpickle.loads(receiver.recv_bytes())
            except EOFError:
                raise RuntimeError(f"Rank {rank} died without a result.") from None
            if isinstance(result, Exception):
                raise result
            results[rank] = result
    return results


def _serve_as_rank(pickled_function, rank, ranks, store, environment, sender):
    watcher = threading.Thread(target=_exit_with_the_caller, daemon=True)
    watcher.start()
    _replace_environment(environment | {"GLOO_SOCKET_IFNAME": "lo"})
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
        function = cloudpickle.loads(pickled_function)
        outcome = cloudpickle.dumps(function())
    except PackingError as error:
        outcome = cloudpickle.dumps(error)
    except BaseException:
        outcome = cloudpickle.dumps(RuntimeError(f"On rank {rank}: {traceback.format_exc()}"))
    sender.send_bytes(outcome)
    # Wait to be killed. An exit would break the other ranks' collectives, and their errors could hide this one's.
    watcher.join()


def _exit_with_the_caller():
    """End this rank if the caller dies without killing it."""
    multiprocessing.parent_process().join()
    os._exit(1)


class LocalContext(WorkerContext):
    """Makes the stream in the rank's own process, and collects the notices."""

    def __init__(self, job, stop_at):
        self.job = job
        self.stop_at = stop_at
        self.step = 0
        self.notices = []

    def emit(self, event):
        if isinstance(event, Log):
            self.notices.append(event.text)

    def steps(self, spec, cursor, epochs, batching, layout):
        is_training = spec is self.job.spec
        if is_training:
            stream = steps_from(spec, cursor, self.job.config.train.packs_per_step, epochs)
        else:
            stream = self.job.evaluation_set.steps()
        for step in stream:
            if is_training:
                self.step = step.info.number
            yield split_step(step, layout.data_ranks, self.job.cost, batching)[layout.data_rank]

    def wants_stop(self):
        return self.step == self.stop_at and dist.get_rank() == 0

    def wants_checkpoint(self):
        return False

    def heartbeat(self):
        pass

    def report(self, checkpoint):
        pass


def job_of(tree, *overrides):
    """Make the job that `train` would send to its workers."""
    config = load_config(tree, overrides).with_code_loaded()
    latest = checkpoints.newest(Location.of(config.run.dir))
    return make_job(config, open_run_sources(config, latest), latest)


class Run:
    """Trains in `folder`, or goes on from the checkpoint there, and holds the metrics and the first rank's notices.

    `stop_at` asks for a stop after that step. `before` is called on each rank first, to plant a fault.
    """

    def __init__(self, tree, folder, *overrides, ranks=1, stop_at=None, before=lambda: None):
        job = job_of(tree, f"run.dir={folder}", *overrides)
        write_run_files(job.folder, job.resolved_config)

        def train():
            before()
            context = LocalContext(job, stop_at)
            loop.run(job, context, torch.device("cpu"))
            return context.notices

        self.job = job
        self.folder = folder
        self.notices = "\n".join(on_ranks(ranks, train)[0])
        self.metrics = list(read_metrics(job.folder))

    def __contains__(self, key):
        return any(key in line for line in self.metrics)

    def __getitem__(self, key):
        """Return a metric's value at each step that has it. No step having it is an error: `[]` would equal `[]`."""
        if key not in self:
            raise KeyError(f"No step of the run in {self.folder} has the metric {key!r}.")
        return [line[key] for line in self.metrics if key in line]

    def kept(self):
        """Return the names of the checkpoints that are still there."""
        return sorted(path.name for path in (self.folder / "checkpoints").glob("step-*"))


def assert_same_training(run, expected):
    """Check that two runs saw the same batches, and differ in their losses and gradients only by rounding."""
    assert run["batch_digest"] == expected["batch_digest"]
    assert run["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert run["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert run["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def weights_of(folder):
    """Read every tensor of a checkpoint, or of a run's newest one."""
    store = TensorStore(checkpoints.named(str(folder), "").folder)
    tensors = {name: torch.empty(saved.size, dtype=saved.properties.dtype) for name, saved in store.shapes().items()}
    assert tensors, f"{folder} holds no tensor"
    store.load(tensors, alone=True)
    return tensors


def assert_identical(left_folder, right_folder):
    left = weights_of(left_folder)
    right = weights_of(right_folder)
    assert left.keys() == right.keys()
    different = [name for name in left if not torch.equal(left[name], right[name])]
    assert not different, f"these tensors differ: {different}"
