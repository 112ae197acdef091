"""The fastest settings that fit, and the fewest GPUs.

Compiling a layer takes seconds, so each layout is traced without recomputation, the choices of recomputation are
forecast from that trace, and only the winner is traced as it will run.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packing.engine.loading.blueprint import Blueprint
from packing.engine.distributed.expert_parallel import splittable_experts
from packing.engine.random_packs import fullest_step
from packing.engine.settings import AUTO
from packing.engine.settings import EngineSettings
from packing.model.isolation.probe import micro_batch_limit
from packing.objectives.base import Objective
from packing.planner.gpus import Gpu
from packing.planner.timeline import Timeline
from packing.planner.tracer import Tracer

_WORTH_IT = 1.01  # a larger micro-batch, or another layout, must be this much faster
_SLOWEST_SPLIT = 1.25  # times the time, to gain headroom for a step that would fit without it
_MOST_GPUS = 4096


@dataclass(frozen=True)
class Choice:
    settings: EngineSettings  # with no `auto` left
    peak_memory: float  # of a step of full packs
    token_s: float  # for each token of that step, on one rank
    has_lighter: bool = False  # whether other settings that were not ruled out would take less memory
    notices: tuple[str, ...] = ()


def choose(
    blueprint: Blueprint,
    settings: EngineSettings,
    gpu: Gpu,
    dtype: str,
    ranks: int,
    limit: float,
    objective: Objective | None = None,
) -> Choice:
    return Search(Tracer(blueprint, settings, gpu, dtype, objective=objective), settings, limit).fastest(ranks)


class Search:
    def __init__(self, tracer: Tracer, asked: EngineSettings, limit: float) -> None:
        """`limit` is the most bytes that tensors may take on a GPU."""
        self.tracer, self.limit, self.depth = tracer, limit, len(tracer.layers)
        self.asked = asked.updated(compile=asked.compile is not False, may_run_eager=asked.compile == AUTO)
        self.trace = functools.cache(self._trace)
        # A weight that trains has a gradient and two moments beside it, and perhaps a reference: all float32.
        trained = 20 if tracer.objective.needs_reference else 16
        sizes = (
            each.numel() * (trained if each.requires_grad else tracer.dtype.itemsize)
            for each in tracer.model.parameters()
        )
        self.state = sum(sizes)
        self.correction = 0.0  # of forecasts that keep products: the compiler drops any that backward does not need

    def fastest(self, ranks: int) -> Choice:
        """If nothing fits, what takes the least memory."""
        limit, candidates = self.limit, list[Choice]()
        while True:
            forecasts = self._forecasts(ranks, limit)
            lightest = min(forecasts, key=lambda each: each.peak_memory)
            fitting = [each for each in forecasts if each.peak_memory <= limit]
            best = functools.reduce(lambda a, b: b if b.token_s * _WORTH_IT < a.token_s else a, fitting or [lightest])
            traced = self._measured(best.settings, ranks, self.trace(best.settings, ranks))
            has_lighter, error = best.peak_memory > lightest.peak_memory, traced.peak_memory - best.peak_memory
            if traced.peak_memory <= self.limit or not has_lighter:
                candidates.append(replace(traced, has_lighter=has_lighter))
            if (
                len(candidates) == 1
                and not self.correction
                and best.settings.kept_products
                and error < -0.02 * self.limit
            ):
                self.correction = error
            elif candidates:
                break
            else:
                limit = best.peak_memory - max(traced.peak_memory - self.limit, 0.01 * self.limit)
        best = min(candidates, key=lambda each: each.token_s)
        return replace(
            best, settings=self._as_compiled(best.settings), notices=tuple(dict.fromkeys(self.tracer.notices))
        )

    def fewest_gpus(self) -> int | None:
        """Beyond one node, in whole nodes. None if no number would do."""
        fewest, rest = self._fewest_unsplit()
        # Each try of a split compiles, so only where one could matter, and for a few likely numbers.
        if self.asked.may_split and (rest > self.limit / 2 or splittable_experts(self.tracer.model)):
            step = math.lcm(self.asked.sequence_parallel, self.asked.expert_parallel, self.asked.shard_group or 1)
            counts = [each for each in (2**power for power in range(1, 13)) if each < (fewest or math.inf)]
            counts = [e for e in counts if e % step == 0 and self._state(self._layouts(e)[-1], e) < 0.9 * self.limit]
            for ranks in counts[:3]:
                if any(each.peak_memory <= self.limit for each in self._forecasts(ranks, self.limit)):
                    return ranks
        return fewest

    def _fewest_unsplit(self) -> tuple[int | None, float]:
        """And the bytes that do not shrink with more GPUs."""
        asked, per_node = self.asked, self.tracer.gpu.per_node
        multiple = math.lcm(asked.sequence_parallel, asked.expert_parallel, asked.shard_group or 1)
        rest = 0.0
        for ranks in range(multiple, _MOST_GPUS + 1, multiple):
            layout = self._layouts(ranks)[-1]
            if (ranks > per_node and ranks % per_node) or self._state(layout, ranks) + rest > self.limit:
                continue
            settings = layout.updated(forward_tokens=self._sizes(layout, ranks)[0])
            peak = [*self._recomputing(settings, ranks, 0)][-1].peak_memory
            if peak <= self.limit:
                return ranks, rest
            if asked.shard_group or asked.sharding == "ddp":  # more would only be replicas
                return None, peak - self._state(layout, ranks)
            rest = 0.95 * (peak - self._state(layout, ranks)) if layout.sharded else 0
        return None, rest

    def _forecasts(self, ranks: int, limit: float) -> list[Choice]:
        choices = [each for layout in self._layouts(ranks) for each in self._sized(layout, ranks, limit)]
        lightest = min(choices, key=lambda each: each.peak_memory)
        # Where the weights fill the GPU, slicing a sequence frees little, and leaves too few tokens for each rank.
        slowest = _SLOWEST_SPLIT * lightest.token_s if lightest.peak_memory < 0.9 * self.tracer.gpu.memory else math.inf
        for layout in self._splits(ranks) if lightest.peak_memory > limit else ():
            split = list(self._sized(layout, ranks, limit))
            if any(each.peak_memory <= limit and each.token_s < slowest for each in split):
                return choices + split
            choices += [e for e in split if e.peak_memory < lightest.peak_memory and e.token_s < lightest.token_s]
        return choices

    def _splits(self, ranks: int) -> Iterator[EngineSettings]:
        """Last resorts: the experts, or each sequence, spread over as much of a node as divides."""
        layout, model = self._layouts(ranks)[-1], self.tracer.model
        node = math.gcd(ranks, self.tracer.gpu.per_node)
        sizes = {
            "expert_parallel": math.gcd(node, layout.shard_group or ranks, splittable_experts(model) or 1),
            "sequence_parallel": 1 if self.tracer.regroups else node,
        }
        for key in layout.may_split if self._state(layout, ranks) < self.limit else ():
            if sizes[key] > 1 and (layout.sharded or key == "sequence_parallel"):
                yield layout.updated(**{key: sizes[key]})

    def _state(self, layout: EngineSettings, ranks: int) -> float:
        return self.state / ((layout.shard_group or ranks) if layout.sharded else 1)

    def _layouts(self, ranks: int) -> list[EngineSettings]:
        """The last takes the least memory."""
        asked, per_node = self.asked, self.tracer.gpu.per_node
        if asked.sharding != AUTO:
            return [asked]
        if asked.needs_fsdp or ranks == 1:
            return [asked.updated(sharding="fsdp" if asked.needs_fsdp else "ddp")]
        others = [asked.updated(sharding="ddp")]
        if ranks > per_node > 1 and ranks % per_node == 0:  # only the gradients' all-reduce leaves a node
            others.append(asked.updated(sharding="fsdp", shard_group=per_node))
        return [*(each for each in others if self._state(each, ranks) < self.limit), asked.updated(sharding="fsdp")]

    def _sizes(self, asked: EngineSettings, ranks: int) -> list[int | None]:
        """Values of `forward_tokens` that divide a rank's packs evenly, smallest first."""
        if asked.forward_tokens != AUTO:
            return [asked.forward_tokens]
        packs, most = asked.packs_per_rank(ranks), micro_batch_limit(self.tracer.model.config.get_text_config())
        counts = {math.ceil(packs / math.ceil(packs / 2**power)) for power in range(packs.bit_length() + 1)}
        return [each * asked.seq_len for each in sorted(counts) if each == 1 or each * asked.seq_len <= most]

    def _sized(self, layout: EngineSettings, ranks: int, limit: float) -> Iterator[Choice]:
        """The lightest choice, and the fastest that fits for each size of micro-batch, for as long as growing pays."""
        before = math.inf
        for size in self._sizes(layout, ranks):
            settings = layout.updated(forward_tokens=size)
            choices = list(self._recomputing(settings, ranks, limit))
            fitting = [self._gathering(each, ranks, limit) for each in choices if each.peak_memory <= limit]
            best = min(fitting, key=lambda each: each.token_s, default=None)
            yield from [best] if best else []
            yield from choices[-1:] if before == math.inf else []
            if best is None or best.token_s * _WORTH_IT > before:
                return
            before = best.token_s

    def _recomputing(self, settings: EngineSettings, ranks: int, limit: float) -> Iterator[Choice]:
        """From no recomputation down to whole layers."""
        wanted = settings.activation_checkpointing

        def forecast(**changes: object) -> Choice:
            return self._forecast(settings.updated(**changes), ranks)

        if wanted in (AUTO, False):
            yield forecast(activation_checkpointing=False)
        if wanted in (AUTO, "selective"):
            products = self.trace(settings.updated(activation_checkpointing=False), ranks).products()
            # Those first that save the most work for a byte, and of those the smallest.
            order = sorted(
                range(len(products)), key=lambda i: (-products[i].flops / products[i].output, products[i].output)
            )
            for count in range(len(order), -1, -1):
                last = forecast(activation_checkpointing="selective", kept_products=tuple(sorted(order[:count])))
                yield last
            excess = last.peak_memory - limit
            saving = last.peak_memory - forecast(activation_checkpointing=True).peak_memory
            whole = min(self.depth, math.ceil(self.depth * excess / max(saving, 1)))
            if whole > 0 and (whole < self.depth or wanted != AUTO):
                yield self._forecast(last.settings.updated(whole_layers=whole), ranks)
        if wanted in (AUTO, True):
            yield forecast(activation_checkpointing=True)

    def _gathering(self, choice: Choice, ranks: int, limit: float) -> Choice:
        """The memory that is left keeps layers gathered. Time and memory are taken as linear in their number."""
        if not choice.settings.sharded or ranks == 1:
            return choice
        every = self._forecast(choice.settings.updated(gathered_layers=self.depth), ranks)
        growth = every.peak_memory - choice.peak_memory
        layers = min(self.depth, int(self.depth * (limit - choice.peak_memory) / max(growth, 1)))
        if not layers:
            return choice
        return Choice(
            choice.settings.updated(gathered_layers=layers),
            choice.peak_memory + growth * layers / self.depth,
            choice.token_s + (every.token_s - choice.token_s) * layers / self.depth,
        )

    def _forecast(self, settings: EngineSettings, ranks: int) -> Choice:
        plain = settings.updated(activation_checkpointing=False, kept_products=None, whole_layers=0)
        forecast = self._measured(settings, ranks, self.trace(plain, ranks).recomputing(settings))
        return (
            replace(forecast, peak_memory=forecast.peak_memory + self.correction)
            if settings.kept_products
            else forecast
        )

    def _measured(self, settings: EngineSettings, ranks: int, timeline: Timeline) -> Choice:
        estimate = self.tracer.estimate(timeline)
        tokens = sum(len(each.ids) for each in fullest_step(settings, ranks)) / settings.sequence_parallel
        return Choice(settings, estimate.peak_memory, estimate.step_s / tokens)

    def _trace(self, settings: EngineSettings, ranks: int) -> Timeline:
        return self.tracer.trace(self._as_compiled(settings), ranks, fullest_step(settings, ranks))

    def _as_compiled(self, settings: EngineSettings) -> EngineSettings:
        """Once `auto` has met a graph break, there is no use in trying again."""
        return settings.updated(compile=False) if self.tracer.notices and settings.may_run_eager else settings
