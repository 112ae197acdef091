"""`packing verify`: the user's own model, back end, precision and data, packed and separate."""

import uuid
from dataclasses import replace

from packing.checkpoint.run_folder import LOGS
from packing.config.loading import ConfigLike, load_config
from packing.core.errors import PackingError
from packing.reports.pages import Shown
from packing.runtime.cluster import cluster_placement, embedded_placement, has_cluster, ray_session
from packing.runtime.supervisor import Supervisor
from packing.runtime.visibility import refuse_job_folder
from packing.stream.read.opening import open_sources
from packing.training.start import make_job
from packing.training.verification import compare_with_separate

_NO_BRANCH = ("run.branch_from=null", "run.skip_steps=0", "train.rewarmup=0")


class Verification(Shown):
    page = "verification"


def verify(config: ConfigLike, *overrides: str, cluster: bool = False) -> Shown:
    """Compare a pack with its documents one by one, on this machine. Raises `PackingError` on a failure.

    With `cluster`, instead try the attention kernel, the network and run.dir on every worker.
    """
    if cluster:
        return check_cluster(config, *overrides)
    result = measure(config, *overrides)
    if result["failures"]:
        raise PackingError("Verification failed: " + "; ".join(result["failures"]) + ".")
    return result


def measure(config: ConfigLike, *overrides: str) -> Verification:
    settings = load_config(config, (*overrides, *_NO_BRANCH))
    job = make_job(settings, open_sources(settings.data), None, index=False)
    return Verification(compare_with_separate(job))


class ClusterCheck(Shown):
    page = "cluster"


def check_cluster(config: ConfigLike, *overrides: str) -> ClusterCheck:
    settings = load_config(config, (*overrides, "run.max_failures=0", *_NO_BRANCH))
    embedded = None if has_cluster() else embedded_placement(settings)
    with ray_session() as start_ray:
        job = make_job(settings, open_sources(settings.data), None, index=False)
        refuse_job_folder(job.folder, "run.dir")
        start_ray(embedded.total_cpus if embedded else 0)
        scratch = job.folder / f".verify-{uuid.uuid4().hex[:8]}"  # so that a run in the folder is left alone
        supervisor = Supervisor(
            replace(job, folder=scratch),
            embedded or cluster_placement(settings),
            "packing.training.verification:check_worker",
        )
        supervisor.logs = job.folder / LOGS
        try:
            supervisor.run()
        finally:
            scratch.delete()
    (checked,) = supervisor.results
    return ClusterCheck(
        run_dir=str(job.folder),
        workers=checked.workers,
        all_reduce_bytes_per_s=checked.bytes_per_s,
        cpu_all_reduce_bytes_per_s=checked.host_bytes_per_s,
        failures=[],
    )
