"""The stream as ready batches, for people who keep their own training loop."""

import atexit
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from packing.config.loading import ConfigLike, load_config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.core.image_spans import ImageSetup
from packing.core.tokens import IGNORE, WEIGHTS
from packing.model.packed import Batch, filler_batch, make_batch
from packing.objectives.base import NextToken
from packing.runtime.cluster import cluster_pool, this_node
from packing.runtime.feeder import Feed, feed_train_workers, in_train_worker
from packing.stream.batching.balance import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.spec import differences, fingerprint, pinned
from packing.stream.startup import make_spec, with_plan_of
from packing.stream.version1.upgrade import upgraded
from packing.tokenization.pretrained import load_pretrained
from packing.training.schedule import limit_reached

_STATE_VERSION = 1
_OPEN_STREAMS: weakref.WeakSet[Generator[RankStep, None, None]] = weakref.WeakSet()


@atexit.register
def _close_streams() -> None:
    """Of loops that were left early. Later on, the modules that their readers need will be gone."""
    for steps in list(_OPEN_STREAMS):
        with suppress(ValueError):  # another thread is still reading it
            steps.close()


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: int  # from 1
    batches: list[dict[str, Any]]  # each for `model(**batch)`; every rank has as many
    target_tokens: int  # over all ranks
    digest: str


class Batches:
    """Iterate over it for the steps of one of `size` data-parallel ranks, until a limit in the config's `train`.

    Processes that give the same `rank`, such as tensor- or pipeline-parallel peers, get identical batches. In a Ray
    Train function, every worker must iterate, and all are fed by one pipeline. Elsewhere each process makes the
    stream for itself.
    """

    def __init__(self, config: ConfigLike, *overrides: str, rank: int = 0, size: int = 1, device: Any = "cpu") -> None:
        if not 0 <= rank < size:
            raise PackingError(f"rank={rank} should be from 0 to size - 1, which is {size - 1}.")
        self._config, self._rank, self._size = load_config(config, overrides), rank, size
        if self._config.train.objective != "sft":
            raise PackingError("Batches gives labels for the model's own loss, so train.objective must be sft.")
        if self._config.train.share_prefixes is True:
            raise PackingError("Batches gives labels for the model's own loss, so train.share_prefixes cannot be true.")
        self._device, self._pretrained = torch.device(device), load_pretrained(self._config)
        self._spec = make_spec(self._config.data, open_sources(self._config.data), self._pretrained)
        self._cursor = self._spec.start(self._config.train)
        if rank == 0:
            announce(self._spec)

    @property
    def images(self) -> ImageSetup | None:
        """For `prepare_model`. None if the data has no images."""
        return self._spec.processor.setup if self._spec.processor else None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step given out, as JSON values. It is the same on every rank, for any `size`."""
        return {
            "format_version": _STATE_VERSION,
            "cursor": self._cursor.to_json(),
            "stream": fingerprint(self._spec, self._config.train),
            "revisions": [source.revision for source in self._config.data.sources],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before iterating."""
        if state.get("format_version") != _STATE_VERSION:
            raise PackingError(f"This state has format version {state.get('format_version')}, not {_STATE_VERSION}.")
        data = pinned(self._config.data, state["stream"], state["revisions"])
        same = [(each.name, each.commit) for each in self._spec.sources] == [
            (each["name"], each["commit"]) for each in state["stream"]["sources"]
        ]
        spec = (
            self._spec
            if same and data.version == self._spec.config.version
            else make_spec(data, open_sources(data), self._pretrained)
        )
        spec = with_plan_of(state["stream"], spec)
        if changed := differences(state["stream"], spec, self._config.train):
            raise PackingError(f"This state is of another stream: {'; '.join(changed)}.")
        self._spec, (self._cursor, remark) = spec, upgraded(state["stream"], spec, Cursor.from_json(state["cursor"]))
        if remark and self._rank == 0:
            notice(remark)

    def __iter__(self) -> Iterator[Step]:
        if limit_reached(self._config.train, self._cursor):
            return
        with closing(self._rank_steps()) as steps:
            _OPEN_STREAMS.add(steps)
            for work in steps:
                info, self._cursor = work.info, work.info.cursor
                yield Step(info.number, info.epoch, self._batches(work), info.target_tokens, info.digest)
                if limit_reached(self._config.train, info.cursor):
                    return

    def _batches(self, work: RankStep) -> list[dict[str, Any]]:
        # transformers divides the summed loss by this, and DDP then averages over the ranks.
        info, targets = work.info, max(work.info.target_tokens, 1)
        objective, batches = NextToken(self._config.train), []
        for packs in work.micro_batches:
            weights = objective.weights(packs, info) * targets
            batch = make_batch(packs.ids, packs.labels, packs.lengths, self._device, weights, images=packs)
            batches.append(
                _arguments(batch, targets / self._size, weighted=not np.allclose(weights, 1, rtol=1e-9, atol=0))
            )
        filler = _arguments(filler_batch(self._device), targets / self._size, weighted=False)
        return batches + [dict(filler) for _ in range(work.num_micro_batches - len(batches))]

    def _rank_steps(self) -> Generator[RankStep, None, None]:
        train = self._config.train
        forward_tokens = None if train.forward_tokens == "auto" else train.forward_tokens
        cost = Cost.of_model(self._pretrained.config, self._config.model.vision_tower != "frozen")
        feed = Feed(
            self._spec,
            self._cursor,
            train.packs_per_step,
            train.epoch_limit,
            cost,
            Batching(forward_tokens),
            self._size,
            None,
            train.max_steps,
        )
        if not in_train_worker():
            return feed.in_this_process(self._rank)
        return feed_train_workers(replace(feed, pool=cluster_pool(self._config.data.actors)), this_node(), self._rank)


def _arguments(batch: Batch, items: float, weighted: bool) -> dict[str, Any]:
    labels = torch.full_like(batch.input_ids, IGNORE)
    labels[0].index_copy_(0, batch.predictors + 1, batch.targets)
    arguments = {**batch.inputs(), "labels": labels, "num_items_in_batch": items}
    if weighted and batch.weights is not None:
        arguments[WEIGHTS] = batch.weights.new_zeros(labels.shape[1]).index_copy(
            0, batch.predictors + 1, batch.weights
        )[None]
    return arguments
