"""`packing verify`: checking that packing changes no result, for the user's own model, precision and data."""

import uuid
from dataclasses import replace

from packing.api.load_config import load_config
from packing.checkpoint.run_folder import LOGS
from packing.config.loading import ConfigLike
from packing.core.errors import PackingError
from packing.reports.pages import Shown
from packing.runtime.cluster import ray_session
from packing.runtime.placement import Demand, place_on_cluster, place_on_this_machine
from packing.runtime.presence import has_cluster
from packing.runtime.ray_train.supervisor import Patience, Supervisor
from packing.runtime.visibility import refuse_job_folder
from packing.stream.read.opening import open_sources
from packing.training.job.start import make_job
from packing.training.verification.compare import compare_with_separate

_WITHOUT_BRANCH = ("run.branch_from=null", "run.skip_steps=0", "train.rewarmup=0")  # no check reads a checkpoint
_CHECK_WORKER = "packing.training.verification.workers:check_worker"


class Verification(Shown):
    """The result of `verify`: how far a pack's results are from those of its documents one by one."""

    page = "verification"


class ClusterCheck(Shown):
    """The result of `verify(cluster=True)`: what each worker found, and the network's bandwidth."""

    page = "cluster"


def verify(config: ConfigLike, *overrides: str, cluster: bool = False) -> Shown:
    """Check on this machine that a pack gives the same results as its documents one by one.

    ```python
    packing.verify("my.yaml")["differences"]
    ```

    It raises `PackingError` if [the check](inspect.md#check-that-packing-is-exact-verify) fails. Otherwise it returns a
    page whose keys include `differences`, `tolerances`, `control`, `tokens_per_s`, `attention`, `isolated_by`,
    `shared_prefixes` and `images`.

    With `cluster=True`, it instead [tries the attention kernel, the network and `run.dir`](cluster.md) on every worker.
    The page then has `workers`, `all_reduce_bytes_per_s` and `cpu_all_reduce_bytes_per_s`.
    """
    if cluster:
        return check_cluster(config, *overrides)
    verification = measure(config, *overrides)
    if verification["failures"]:
        raise PackingError("Verification failed: " + "; ".join(verification["failures"]) + ".")
    return verification


def measure(config: ConfigLike, *overrides: str) -> Verification:
    """Make the comparison of `verify`, and return it even if it has failures."""
    settings = load_config(config, (*overrides, *_WITHOUT_BRANCH))
    job = make_job(settings, open_sources(settings.data), None, index=False)
    return Verification(compare_with_separate(job))


def check_cluster(config: ConfigLike, *overrides: str) -> ClusterCheck:
    """Start the workers that the run would have, and have each of them check itself. Raises on a failure."""
    settings = load_config(config, (*overrides, "run.max_failures=0", *_WITHOUT_BRANCH))
    demand = Demand.from_config(settings)
    local_placement = None if has_cluster() else place_on_this_machine(demand)
    with ray_session() as connect:
        job = make_job(settings, open_sources(settings.data), None, index=False)
        refuse_job_folder(job.folder, "run.dir")
        connect(local_placement.total_cpus if local_placement else 0)
        scratch = job.folder / f".verify-{uuid.uuid4().hex[:8]}"  # so that a run in the folder is left alone
        supervisor = Supervisor(
            job=replace(job, folder=scratch),
            placement=local_placement or place_on_cluster(demand),
            entry=_CHECK_WORKER,
            patience=Patience.from_config(settings.run),
            logs=job.folder / LOGS,
        )
        try:
            (checked,) = supervisor.run().results
        finally:
            scratch.delete()
    return ClusterCheck(
        run_dir=str(job.folder),
        workers=checked.workers,
        all_reduce_bytes_per_s=checked.bytes_per_s,
        cpu_all_reduce_bytes_per_s=checked.host_bytes_per_s,
        failures=[],
    )
