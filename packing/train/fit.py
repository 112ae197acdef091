"""One call of Ray Train."""

import functools
import pickle
import threading
from concurrent.futures import Future
from typing import Any

from packing.stream.embedded import TRAINER
from packing.stream.fork_server import ROLE_VARIABLE
from packing.train.job import Job


def start_fit(job: Job, mailbox: Any) -> Future[Any]:
    """On the main thread, `fit` would take over Ctrl-C."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.config import LoggingConfig

    from packing.train.process_group import torch_config

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # This one polls the dashboard, and where there is none it holds up the end by ten seconds.
            # Ray frees a placement group anyway when the actor that made it dies.
            callbacks = super()._create_default_callbacks()
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    placement = job.placement
    trainer = Trainer(
        functools.partial(_work, pickle.dumps(job), mailbox),
        torch_config=torch_config(placement.gpu, 1800),
        scaling_config=ScalingConfig(
            num_workers=placement.least if placement.least == placement.most else (placement.least, placement.most),
            use_gpu=placement.gpu,
            resources_per_worker={"CPU": placement.cpus, **({"GPU": 1} if placement.gpu else {})},
        ),
        run_config=RunConfig(
            name="checkpoints",
            storage_path=job.folder.path,
            storage_filesystem=job.folder.fs,
            worker_runtime_env={"env_vars": {ROLE_VARIABLE: TRAINER}},
            logging_config=LoggingConfig(log_level="ERROR"),
        ),
    )
    future: Future[Any] = Future()

    def fit() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return future


def _work(job: bytes, mailbox: Any) -> None:
    """The job is pickled so that Ray Train's controller can pass it on without importing transformers."""
    from packing.train.worker import work

    work(pickle.loads(job), mailbox)
