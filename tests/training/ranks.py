"""The real training loop on several gloo ranks, without Ray. A run takes about a second."""

import multiprocessing
import os
import tempfile
import traceback

import cloudpickle
import torch
import torch.distributed as dist

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.run_folder import describe_run, read_metrics
from packing.config.loading import load_config
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.stream.batching.steps import rank_steps
from packing.stream.pack.block_packer import steps_from
from packing.training import loop
from packing.training.context import Log, WorkerContext
from packing.training.start import make_job, open_run_sources

_CONTEXT = multiprocessing.get_context("forkserver")
_USED = ["transformers.models.llama.modeling_llama", "peft", "pandas", "fastokens", "torch._inductor.compile_fx"]
_CONTEXT.set_forkserver_preload([__name__, *_USED])  # or each rank would import them again


class LocalContext(WorkerContext):
    def __init__(self, job, stop_at):
        self.job, self.stop_at, self.step, self.notices = job, stop_at, 0, []

    def emit(self, event):
        if isinstance(event, Log):
            self.notices.append(event.text)

    def steps(self, spec, cursor, epochs, batching, layout):
        stream = steps_from(spec, cursor, self.job.config.train.packs_per_step, epochs)
        for step in stream if spec is self.job.spec else self.job.evaluation_set.steps():
            if spec is self.job.spec:
                self.step = step.info.number
            yield rank_steps(step, layout.data_ranks, self.job.cost, batching)[layout.data_rank]

    def wants_stop(self):
        return self.step == self.stop_at and dist.get_rank() == 0

    def wants_checkpoint(self):
        return False

    def heartbeat(self):
        pass

    def report(self, checkpoint):
        pass


def _rank(payload, rank, ranks, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    try:
        results.put((rank, cloudpickle.loads(payload)()))
    except PackingError as error:
        results.put((rank, error))
    except BaseException:
        results.put((rank, RuntimeError(traceback.format_exc())))


def on_ranks(ranks, function):
    """What `function` returns on each rank. The first error is raised."""
    results = _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(cloudpickle.dumps(function), rank, ranks, f"{folder}/store", results) for rank in range(ranks)]
        processes = [_CONTEXT.Process(target=_rank, args=each) for each in arguments]
        for process in processes:
            process.start()
        try:
            found = {}
            while len(found) < ranks:
                rank, found[rank] = results.get(timeout=200)
                if isinstance(found[rank], Exception):
                    raise found[rank]
            return [found[rank] for rank in range(ranks)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def job_of(tree, *overrides):
    config = load_config(tree, overrides).with_code_loaded()
    latest = checkpoints.newest(Location.of(config.run.dir))
    return make_job(config, open_run_sources(config, latest), latest)


class Run:
    def __init__(self, tree, folder, *overrides, ranks=1, stop_at=None, before=lambda: None):
        """`before` is called on each rank, to plant a fault."""
        self.job = job = job_of(tree, f"run.dir={folder}", *overrides)
        self.folder = folder
        describe_run(job.folder, job.config)

        def work():
            before()
            context = LocalContext(job, stop_at)
            loop.run(job, context, torch.device("cpu"))
            return context.notices

        self.notices = "\n".join(on_ranks(ranks, work)[0])
        self.metrics = list(read_metrics(job.folder))

    def __getitem__(self, key):
        return [line[key] for line in self.metrics if key in line]

    def kept(self):
        return sorted(path.name for path in (self.folder / "checkpoints").glob("step-*"))


def weights_of(folder):
    from packing.checkpoint.tensor_store import TensorStore

    store = TensorStore(checkpoints.named(str(folder), "").folder)
    tensors = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in store.shapes().items()}
    store.load(tensors, alone=True)
    return tensors


def assert_identical(left, right):
    left, right = weights_of(left), weights_of(right)
    assert left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)
