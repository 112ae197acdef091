"""Explaining why an attempt failed: one line for the user, and all the evidence in a log file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import ray

from packing.core.errors import brief
from packing.runtime import compat
from packing.storage.location import Location, log_failure
from packing.training.worker.context import Failed

_DEATH = re.compile("actor (has )?died|unavailable|is dead")  # in Ray's words
_CONSEQUENCE = re.compile("gloo|NCCL|ActorDied|ActorUnavailable")  # what a rank raises when another process has failed
_STDERR_LINES = 100


def explain_failure(ray_error: BaseException | None, reports: Sequence[Failed], logs: Location) -> str:
    """Write a log file to `logs`, and return a line that gives the likeliest cause and names that file.

    `ray_error` is what Ray raised on the driver, and `reports` are the workers' own, in the order of their arrival.
    """
    worker_errors = getattr(ray_error, "worker_failures", {}).values()
    ray_messages = [str(error).strip() for error in worker_errors] or [str(ray_error)]
    evidence = [*(report.traceback for report in reports), "From Ray:", *ray_messages, *_read_workers_stderr()]
    return _find_cause(ray_messages, reports) + log_failure(logs, "\n\n".join(evidence))


def _find_cause(ray_messages: list[str], reports: Sequence[Failed]) -> str:
    """Pick out the first failure. It makes the other workers fail too, so their errors count for less."""
    for report in reports:
        if not _CONSEQUENCE.search(report.summary):
            return report.summary
    for message in ray_messages:
        if _DEATH.search(message):
            return f"{_name_actor(message)} died, or its node did."
    if reports:
        return reports[0].summary
    return brief(Exception(ray_messages[0].splitlines()[-1]))


def _name_actor(ray_message: str) -> str:
    if "_Feeder" in ray_message:
        return "the feeder"
    if "TrainWorker" in ray_message:
        return "a training worker"
    return "an actor"


def _read_workers_stderr() -> Iterator[str]:
    """Yield the end of the standard error of each of this job's processes on this node.

    A crash in native code shows only there, and an embedded Ray's logs are deleted with it.
    """
    job_id = ray.get_runtime_context().get_job_id()
    with suppress(OSError):
        for file in sorted((compat.session_folder() / "logs").glob(f"worker-*-{job_id}-*.err")):
            lines = file.read_text(errors="replace").splitlines()
            lines = [line for line in lines if not line.startswith(":")]  # Ray's own markers, such as ":actor_name:"
            if lines:
                yield f"{file.name}:\n" + "\n".join(lines[-_STDERR_LINES:])
