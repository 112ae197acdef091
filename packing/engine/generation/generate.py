"""Generating on all ranks of an engine: who answers which prompt, in which batches, and in step with whom."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from packing.engine.distributed.layout import ParallelLayout
from packing.engine.distributed.replication import Alone
from packing.engine.generation.batches import BatchLimits, MemoryModel, spare_memory
from packing.engine.generation.one_batch import BatchGenerator
from packing.engine.generation.sampling import Answer, Prompt, Request, Sampling, Way
from packing.engine.generation.ways import choose_way
from packing.engine.settings import EngineSettings
from packing.model.agreement import gather_from_ranks
from packing.model.devices import autocast
from packing.model.isolation.prepare import PrepareResult
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel
from packing.model.structure import frozen_bytes, stop_tokens_of, using_attention

# Not cuDNN's, which torch prefers on some GPUs. It builds a plan for each number of keys, and so for each token.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LEAST_PREFILL_TOKENS = 8192  # with no gradient, a pass of so many takes little, however small the training passes are
_SHARE_FOR_WEIGHTS = 0.4  # of the spare memory


@dataclass
class Generator:
    """The parts of an engine that generation needs. The model must be in evaluation mode, with gradients off."""

    packed: PackedModel
    parallel: Alone
    settings: EngineSettings
    layout: ParallelLayout
    device: torch.device
    dtype: torch.dtype
    prepared: PrepareResult
    heartbeat: Callable[[], None]
    log: Callable[[str], Any]
    way: Way | None = None  # chosen at the first call

    def __call__(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Answer]]:
        """Return each prompt's answers. All ranks give the same arguments, divide the work, and get all the answers."""
        model = self.packed.model
        stop_tokens = self._of_all_ranks(stop_tokens_of(model))[0]  # under FSDP, only that rank has loaded the files
        spare_bytes = min(self._of_all_ranks(spare_memory(self.device)))
        generate_batch = BatchGenerator(model, self.device, sampling, stop_tokens, self.settings.images)
        answers: dict[Request, Answer] = {}

        def generate_all() -> None:
            self.way = self.way or self._choose_way(generate_batch)
            limits = self._batch_limits(spare_bytes, self.way)
            with self._in_step_with_other_ranks():
                for batch in limits.divide(self._requests_of_rank(prompts, sampling), prompts, sampling):
                    answers.update(zip(batch, generate_batch(batch, prompts, self.way), strict=True))

        # Where there is room, the weights are gathered and cast once, and not for every token.
        keeps_weights = frozen_bytes(model, self.dtype) <= _SHARE_FOR_WEIGHTS * spare_bytes
        with (
            self.parallel.keeping_gathered() if keeps_weights else nullcontext(),
            autocast(self.device, self.dtype, keep_casts=keeps_weights),
            using_attention(model, self.prepared.plain_attention),
            sdpa_kernel(SDPA_KERNELS),
        ):
            self.packed.call_as_a_pass(generate_all)

        for answers_of_rank in self._of_all_ranks(answers):
            answers |= answers_of_rank
        return [
            [answers[Request(prompt, answer)] for answer in range(sampling.answers)] for prompt in range(len(prompts))
        ]

    def _requests_of_rank(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Request]:
        """Deal the prompts out by length, the longest first. Ranks that share a sequence in training work apart."""
        by_length = sorted(range(len(prompts)), key=lambda number: -len(prompts[number].ids))
        of_rank = by_length[self.layout.rank :: self.layout.ranks]
        return [Request(prompt, answer) for prompt in of_rank for answer in range(sampling.answers)]

    def _choose_way(self, generate_batch: BatchGenerator) -> Way:
        isolation = self.prepared.isolation
        tolerance = max(isolation.tolerance, 2 * isolation.difference)  # some models magnify rounding
        way = choose_way(generate_batch, self.dtype, tolerance, agree=self.layout.ranks > 1)
        if not way.uses_cache:
            self.log(
                f"Warning: with a KV cache, transformers gives other logits for {type(self.packed.model).__name__} "
                "than without. So it generates without one, which is far slower."
            )
        return way

    def _batch_limits(self, spare_bytes: float, way: Way) -> BatchLimits:
        has_scans = any(not regrouping.attends for regrouping in regrouped(self.packed).values())
        is_eager = self.prepared.plain_attention == "eager"
        return BatchLimits(
            memory=MemoryModel.of(self.packed.model.config, is_eager=is_eager, has_scans=has_scans),
            spare_bytes=spare_bytes,
            prefill_tokens=max(self.settings.most_rank_tokens, _LEAST_PREFILL_TOKENS),
            way=way,
        )

    @contextmanager
    def _in_step_with_other_ranks(self) -> Iterator[None]:
        """Under FSDP a pass may be a collective. So a rank that has finished runs idle passes until all have."""
        model = self.packed.model

        def before_pass(_model: Any, _args: Any) -> None:
            self._is_any_rank_busy(is_busy=True)

        with model.register_forward_pre_hook(before_pass):
            yield
        one_token = torch.ones(1, 1, dtype=torch.long, device=self.device)
        while self._is_any_rank_busy(is_busy=False):
            model(input_ids=one_token, use_cache=False)

    def _is_any_rank_busy(self, is_busy: bool) -> bool:
        self.heartbeat()
        if not self.settings.sharded or self.layout.ranks == 1:
            return is_busy
        busy_ranks = torch.full((), int(is_busy), device=self.device)
        dist.all_reduce(busy_ranks)
        return is_busy or bool(busy_ranks)

    def _of_all_ranks(self, value: Any) -> list[Any]:
        return gather_from_ranks(value) if self.layout.ranks > 1 else [value]
