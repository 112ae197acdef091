"""The stream as ready batches, for people who keep their own training loop."""

import atexit
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from packing.api.load_config import load_config
from packing.checkpoint.limits import limit_reached
from packing.checkpoint.record import BatchesState
from packing.checkpoint.upgrade import read_batches_state
from packing.config.loading import ConfigLike
from packing.core.columns import LOSS_WEIGHTS
from packing.core.console import notice
from packing.core.errors import Ambiguous, PackingError, brief
from packing.core.image_spans import ImageSetup
from packing.core.tokens import IGNORE
from packing.model.batch import Batch, filler_batch, make_batch
from packing.runtime.cluster import this_node
from packing.runtime.feeder import Feed, feed_train_workers, in_train_worker
from packing.runtime.placement import pool_on_cluster
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.stream.branch import find_bookmarks, replaced_images_at
from packing.stream.fingerprint import differences, fingerprint, keep_rates, pin_sources
from packing.stream.read.opening import open_sources
from packing.stream.remarks import check_ratings, refuse_losses, show_remarks
from packing.stream.settings import Conventions
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.auto_values import with_step_size
from packing.training.job.initial_model import with_initial_model
from packing.training.worker.settings import objective_of

_OPEN_STREAMS: weakref.WeakSet[Generator[RankStep, None, None]] = weakref.WeakSet()


@atexit.register
def _close_streams() -> None:
    """Close the streams of loops that were left early, while the modules that their readers need are still loaded."""
    for steps in list(_OPEN_STREAMS):
        with suppress(ValueError):  # another thread is still reading it
            steps.close()


@dataclass(frozen=True)
class Step:
    """One rank's part of an optimizer step."""

    number: int  # from 1
    epoch: int  # from 1
    batches: list[dict[str, Any]]  # micro-batches, each for `model(**batch)`. Every rank has the same number.
    target_tokens: int  # over all ranks
    digest: str  # of the whole step, as `batch_digest` in a run's metrics


class Batches:
    """The steps of one data-parallel rank, as ready batches for your own training loop.

    ```python
    batches = packing.Batches("my.yaml", rank=rank, size=size, device=device)
    for step in batches:
        for batch in step.batches:  # gradient accumulation
            model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    ```

    `size` is the number of data-parallel ranks. The steps are those that `train` would take, and end at the limit in
    the config's `train` section. See [Your own loop](own-loop.md#write-your-own-training-loop). Each step has these
    attributes:

    - `number`, `epoch`: both count from 1.
    - `batches`: this rank's micro-batches, on `device`, each for `model(**batch)`. Every rank gets the same number of
      them. Each has up to `train.forward_tokens` tokens, which is `seq_len` by default.
    - `target_tokens`: the number of targets over all ranks.
    - `digest`: the step's `batch_digest`, as in a run's metrics.

    A batch has labels for the model's own loss. So `train.objective` must be `sft`, and prefixes are not shared. A step
    with [several answers to a prompt](sharing.md#packs-hold-more-when-prompts-are-shared) then holds more than
    `train.packs_per_step` × `seq_len` tokens, in more micro-batches. With `train.loss_weighting: document`, or with
    weights in the rows, a batch also has `loss_weights`. A model applies them once it has been through `prepare_model`.

    Processes that give the same `rank`, such as tensor- or pipeline-parallel peers, get identical batches. In a Ray
    Train function, every worker must iterate, and one pipeline feeds them all. Elsewhere each process reads and
    tokenizes the data for itself.

    Some errors in the data are raised when the batches are first used, and not by `Batches(...)`. Examples are chats
    that are mostly too long, and a file that needs an `encoding`. They do not stop a loop that has loaded a state.
    """

    def __init__(
        self,
        config: ConfigLike,
        *overrides: str,
        rank: int = 0,
        size: int = 1,
        device: torch.device | str | int = "cpu",
    ) -> None:
        if not 0 <= rank < size:
            raise PackingError(f"rank={rank} should be from 0 to size - 1, which is {size - 1}.")
        self._asked = with_initial_model(load_config(config, overrides))
        if self._asked.train.objective != "sft":
            raise PackingError("Batches gives labels for the model's own loss, so train.objective must be sft.")
        if self._asked.train.share_prefixes is True:
            raise PackingError("Batches gives labels for the model's own loss, so train.share_prefixes cannot be true.")
        self._rank = rank
        self._size = size
        self._device = torch.device(device)
        self._pretrained = load_pretrained(self._asked)
        # Why a new stream cannot read the data. It is raised on first use, since a state's conventions may settle it.
        self._refusal: PackingError | None = None
        try:
            sources = open_sources(self._asked.data)
        except Ambiguous as error:
            self._refusal = error
            return
        try:
            self._spec = make_spec(self._asked.data, sources, self._pretrained)
        except PackingError as error:
            if not self._reads_without_strict_rows():
                raise
            self._refusal = error
            return
        self._config = with_step_size(self._asked, self._spec)
        self._cursor = self._spec.start(self._config.train)
        if rank == 0:
            show_remarks(self._spec)

    def _reads_without_strict_rows(self) -> bool:
        data = self._asked.data
        conventions = Conventions(strict_rows=False)
        try:
            make_spec(data, open_sources(data, conventions=conventions), self._pretrained, conventions)
        except PackingError:
            return False
        return True

    def _raise_refusal(self) -> None:
        if self._refusal:
            raise self._refusal

    @property
    def seq_len(self) -> int:
        """The most tokens in a pack, for `prepare_model`. Under `data.seq_len: auto`, loading a state may change it."""
        self._raise_refusal()
        return self._spec.packing.seq_len

    @property
    def images(self) -> ImageSetup | None:
        """What `prepare_model` needs for images, or None if the data has none."""
        self._raise_refusal()
        return self._spec.processor.setup if self._spec.processor else None

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last step that was yielded, as JSON values. It is the same on every rank."""
        self._raise_refusal()
        state = BatchesState(
            cursor=self._cursor,
            stream=fingerprint(self._spec, self._config.train),
            revisions=[source.revision for source in self._config.data.sources],
        )
        return state.to_stored()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from what `state_dict` returned, with any `size`.

        Call it before iterating. It refuses a state that was saved with other data, or other batches.
        """
        try:
            stored = read_batches_state(state)
        except ValueError as error:
            raise PackingError(f"This state cannot be read: {brief(error)}") from None
        spec = keep_rates(stored.stream, self._spec_as_begun(stored))
        config = with_step_size(self._asked, spec, stored.stream)
        if changes := differences(stored.stream, spec, config.train) or replaced_images_at(spec, stored.cursor):
            raise PackingError(f"This state is of another stream: {'; '.join(changes)}.")
        self._spec = replace(spec, is_new=False)
        self._config = config
        self._cursor = find_bookmarks(stored.cursor, spec)
        self._refusal = None
        if self._rank == 0:
            for text in stored.notices:
                notice(text)

    def _spec_as_begun(self, stored: BatchesState) -> StreamSpec:
        """Return the config's stream with the source names, hub commits and conventions that the state's began with."""
        conventions = stored.stream.conventions
        sources_then = [(source.name, source.commit) for source in stored.stream.sources]
        sources_now = None if self._refusal else [(source.name, source.commit) for source in self._spec.sources]
        if sources_then == sources_now and conventions == self._spec.conventions:
            return self._spec
        data = pin_sources(self._asked.data, stored.stream, stored.revisions)
        return make_spec(data, open_sources(data, conventions=conventions), self._pretrained, conventions)

    def __iter__(self) -> Iterator[Step]:
        self._raise_refusal()
        # Only now is it known that no state will be loaded, which would bring its own length.
        refuse_losses(self._spec)
        check_ratings(self._spec)
        self._config.check_against_seq_len()
        if limit_reached(self._config.train, self._cursor):
            return
        with closing(self._rank_steps()) as rank_steps:
            _OPEN_STREAMS.add(rank_steps)
            for rank_step in rank_steps:
                info = rank_step.info
                self._cursor = info.cursor
                yield Step(
                    number=info.number,
                    epoch=info.epoch,
                    batches=self._micro_batches(rank_step),
                    target_tokens=info.target_tokens,
                    digest=info.digest,
                )
                if limit_reached(self._config.train, info.cursor):
                    return

    def _rank_steps(self) -> Generator[RankStep, None, None]:
        train = self._config.train
        forward_tokens = None if train.forward_tokens == "auto" else train.forward_tokens
        trains_tower = self._config.model.vision_tower != "frozen"
        feed = Feed(
            spec=self._spec,
            cursor=self._cursor,
            packs_per_step=train.packs_per_step,
            epochs=train.epoch_limit,
            cost=Cost.from_model_config(self._pretrained.config, trains_tower),
            batching=Batching(forward_tokens, seq_len=self.seq_len),
            ranks=self._size,
            pool=None,
            last_step=train.max_steps,
        )
        if not in_train_worker():
            return feed.in_this_process(self._rank)
        feed = replace(feed, pool=pool_on_cluster(self._config.data.actors))
        return feed_train_workers(feed, this_node(), self._rank)

    def _micro_batches(self, rank_step: RankStep) -> list[dict[str, Any]]:
        """Make the model's arguments for each micro-batch, and add fillers until every rank has the same number."""
        step_targets = max(rank_step.info.target_tokens, 1)
        # transformers divides the summed loss by this, and DDP then averages over the ranks.
        items_in_batch = step_targets / self._size
        objective = objective_of(self._config.train)

        micro_batches = []
        for packs in rank_step.micro_batches:
            weights = objective.token_weights(packs, rank_step.info)
            assert weights is not None
            weights = weights * step_targets  # so that each target of a plain mean has the weight 1
            batch = make_batch(packs.ids, packs.labels, packs.lengths, self._device, weights, images=packs)
            is_weighted = not np.allclose(weights, 1, rtol=1e-9, atol=0)
            micro_batches.append(_model_arguments(batch, items_in_batch, is_weighted))

        filler = _model_arguments(filler_batch(self._device), items_in_batch, is_weighted=False)
        while len(micro_batches) < rank_step.num_micro_batches:
            micro_batches.append(dict(filler))
        return micro_batches


def _model_arguments(batch: Batch, items_in_batch: float, is_weighted: bool) -> dict[str, Any]:
    """Make the keyword arguments of a transformers model. `labels` and the loss weights are [1, tokens], unshifted."""
    target_positions = batch.predictors + 1
    labels = torch.full_like(batch.input_ids, IGNORE)
    labels[0].index_copy_(0, target_positions, batch.targets)
    arguments = {**batch.inputs(), "labels": labels, "num_items_in_batch": items_in_batch}
    if is_weighted and batch.weights is not None:
        weights = batch.weights.new_zeros(labels.shape[1]).index_copy(0, target_positions, batch.weights)
        arguments[LOSS_WEIGHTS.name] = weights[None]
    return arguments
