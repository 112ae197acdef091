"""The workers of `packing.Engine` as Ray actors, on the running cluster or on an embedded Ray."""

import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from packing.config.train import RunConfig, TrainConfig
from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.runtime import compat
from packing.runtime.cluster import find_capacity, ray_session, this_node
from packing.runtime.embedded import count_cores, wait_for_exit
from packing.runtime.own_loop.actor import EngineActor, Outcome
from packing.runtime.placement import Demand, Placement, place_on_cluster, place_on_this_machine
from packing.runtime.presence import has_cluster
from packing.runtime.ray_train.process_group import is_on_loopback
from packing.runtime.ray_train.watchdogs import NodeWatchdog
from packing.storage.credentials import Credentials
from packing.training.own_loop.worker import OutOfMemory
from packing.training.own_loop.workers import Workers

_POLL_S = 1.0
_GRACE_S = 10.0  # after one rank's error, for the others to end their call too
_WAIT_FOR_OWN_GPUS_S = 10.0  # on an embedded Ray, where no node can join


class _SharedRay:
    """The connection to Ray that all open engines use. The last of them to close ends it."""

    def __init__(self) -> None:
        self._users = 0
        self._session = ExitStack()
        self.is_embedded = False

    @contextmanager
    def placing(self, demand: Demand) -> Iterator[Placement]:
        """Connect for the length of a `with` block, and yield what the workers get."""
        demand = replace(demand, most_packs=sys.maxsize, actors=0)  # a call has any size, and the driver tokenizes it
        is_first = not self._users
        if is_first:
            self.is_embedded = not has_cluster()
        local_placement = place_on_this_machine(demand) if self.is_embedded else None
        self._users += 1
        try:
            if is_first:
                connect = self._session.enter_context(ray_session())
                connect(count_cores() + 1)  # these workers reserve none, so they are for whatever else the caller runs
            yield local_placement or place_on_cluster(demand)
        finally:
            self._users -= 1
            if not self._users:
                self._session.close()


_RAY = _SharedRay()


def count_cluster_gpus() -> float:
    """Count the GPUs that the running cluster can have."""
    with ray_session() as connect:
        connect(0)
        return sum(kind.gpus * kind.count for kind in find_capacity().kinds if kind.gpus)


class RayWorkers(Workers):
    """An error leaves them running only if it is the user's to fix, and no rank is left waiting for another."""

    def __init__(self, train: TrainConfig, run: RunConfig) -> None:
        self._wait_for_nodes_s = run.wait_for_nodes_s
        self._stall_timeout_s = run.stall_timeout_s
        self._actors: list[Any] = []
        self._local_processes: list[psutil.Process] = []
        self._unfinished: list[ray.ObjectRef] = []  # of a call that Ctrl-C has interrupted
        self._resources = ExitStack()  # the actors, and the room that is reserved for them
        self._connection = ExitStack()
        try:
            self._placement = self._connection.enter_context(_RAY.placing(Demand.of_training(train)))
            self.renew()
        except BaseException:
            self.close()
            raise

    def renew(self) -> None:
        self._resources.close()
        if not ray.is_initialized():
            raise PackingError("Ray has been shut down. Make a new engine, and load the save in that.")
        try:
            self._launch(self._placement)
            self._join(self._placement)
        except ray.exceptions.RayError as error:
            raise PackingError(f"The workers could not start: {_last_line(error)}") from error
        self.lost = None

    def call_each(self, method: str, arguments_by_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not ray.is_initialized():  # any call would start another
            raise self._lose("Ray has been shut down.")
        if self._unfinished:
            self._wait(may_stall=False)
        pairs = zip(self._actors, arguments_by_rank, strict=True)
        self._unfinished = [actor.run.remote(method, *arguments) for actor, arguments in pairs]
        outcomes = self._wait(may_stall=method == "start")  # downloading and compiling have no heartbeat
        for outcome in outcomes:
            if outcome.refusal:
                raise outcome.refusal
        return [outcome.value for outcome in outcomes]

    def close(self) -> None:
        with self._connection:
            self._resources.close()

    def _launch(self, placement: Placement) -> None:
        bundle = {"CPU": placement.cpus_per_worker, "GPU": int(placement.use_gpu)}
        if _RAY.is_embedded:
            bundle["CPU"] = 0
        free = ray.available_resources()
        room = min((free.get(name, 0) // amount for name, amount in bundle.items() if amount), default=sys.maxsize)
        self.count = int(max(placement.min_workers, min(placement.max_workers, room)))

        options: dict[str, Any] = {"num_cpus": bundle["CPU"], "num_gpus": bundle["GPU"], "max_concurrency": 2}
        if any(bundle.values()):
            group = placement_group([{name: amount for name, amount in bundle.items() if amount}] * self.count, "PACK")
            self._resources.callback(_if_connected, remove_placement_group, group)
            watchdog = NodeWatchdog(placement, _WAIT_FOR_OWN_GPUS_S if _RAY.is_embedded else self._wait_for_nodes_s)
            while not group.wait(_POLL_S):
                watchdog.check()
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group)
        self._resources.callback(_if_connected, self._kill_actors)
        actor_class = ray.remote(EngineActor).options(**options)
        self._actors = [actor_class.remote() for _ in range(self.count)]

    def _join(self, placement: Placement) -> None:
        """Number the ranks so that those of a node are neighbours, and make their process group."""
        seats = ray.get([actor.seat.remote() for actor in self._actors])
        order = sorted(range(self.count), key=lambda index: seats[index])
        self._actors = [self._actors[index] for index in order]
        seats = [seats[index] for index in order]
        with suppress(psutil.Error):  # a node's processes may be in another container
            self._local_processes = [psutil.Process(seat.pid) for seat in seats if seat.node == this_node()]
        if is_on_loopback():  # a TCP store would listen on every address
            address = f"file://{compat.session_folder() / uuid.uuid4().hex}"
        else:
            address = ray.get(self._actors[0].free_address.remote())
        credentials = Credentials.of_this_process()
        joined = []
        for rank, (actor, seat) in enumerate(zip(self._actors, seats, strict=True)):
            node_gpus = [gpu for other in seats if other.node == seat.node for gpu in other.gpus]
            joined.append(actor.join.remote(address, rank, self.count, node_gpus, placement, credentials))
        ray.get(joined)

    def _wait(self, may_stall: bool) -> list[Outcome]:
        """Wait until every rank has ended its call, and show the first one's messages meanwhile."""
        waiting = {reference: rank for rank, reference in enumerate(self._unfinished)}
        outcomes: dict[int, Outcome] = {}
        progress_at = time.monotonic()
        refused_at = None
        while waiting:
            ready, _ = ray.wait(list(waiting), timeout=_POLL_S)
            for reference in ready:
                rank = waiting.pop(reference)
                outcomes[rank] = self._outcome_of(reference, rank)
                if outcomes[rank].refusal:
                    refused_at = refused_at or time.monotonic()
            if ready or self._has_progressed():
                progress_at = time.monotonic()
            if waiting and refused_at and time.monotonic() - refused_at > _GRACE_S:
                refusal = next(outcome.refusal for outcome in outcomes.values() if outcome.refusal)
                self._lose(str(refusal))
                raise refusal
            if not may_stall and time.monotonic() - progress_at > self._stall_timeout_s:
                raise self._lose(f"The workers made no progress for {self._stall_timeout_s:g} s (run.stall_timeout_s).")
        self._unfinished = []
        return [outcomes[rank] for rank in range(self.count)]

    def _outcome_of(self, reference: ray.ObjectRef, rank: int) -> Outcome:
        """Fetch one rank's outcome. If the workers cannot go on after it, end them and raise."""
        try:
            outcome: Outcome = ray.get(reference)
        except ray.exceptions.RayTaskError as error:  # such as arguments that the worker cannot unpickle
            raise self._lose(f"Worker {rank} failed: {_last_line(error)}") from error
        except ray.exceptions.RayError as error:
            raise self._lose(f"Worker {rank} died, or its node did.") from error
        for text in outcome.messages:
            notice(text)
        if isinstance(outcome.refusal, OutOfMemory) and self.count > 1:
            self._lose(f"Worker {rank} ran out of GPU memory.")
            raise outcome.refusal
        if outcome.failure:
            lost = self._lose(self._find_dead_worker() or f"Worker {rank} failed: {outcome.failure}")
            raise lost from RuntimeError(outcome.traceback)
        return outcome

    def _find_dead_worker(self) -> str | None:
        """One worker's death shows in the others as the failure of a collective."""
        for rank, actor in enumerate(self._actors):
            try:
                ray.get(actor.seat.remote(), timeout=_GRACE_S)
            except ray.exceptions.RayError:
                return f"Worker {rank} died, or its node did."
        return None

    def _has_progressed(self) -> bool:
        with suppress(ray.exceptions.RayError):  # the call's own outcome will say what has happened
            had_heartbeat, messages = ray.get(self._actors[0].take_news.remote(), timeout=_GRACE_S)
            for text in messages:
                notice(text)
            return had_heartbeat
        return False

    def _lose(self, reason: str) -> PackingError:
        """End all workers, and return the error to raise. The connection to Ray stays, for those that replace them."""
        self.lost = reason
        _if_connected(self._kill_actors)
        return PackingError(reason)

    def _kill_actors(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        wait_for_exit(self._local_processes)  # `kill` only asks for it
        self._actors = []
        self._local_processes = []
        self._unfinished = []


def _if_connected(function: Any, *arguments: Any) -> None:
    """Clean up, unless the caller has shut Ray down already. Ray would then start another."""
    if ray.is_initialized():
        function(*arguments)


def _last_line(error: BaseException) -> str:
    return brief(Exception(str(error).strip().splitlines()[-1]))
