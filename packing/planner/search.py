"""Searching for the fastest settings that fit, and for the fewest GPUs.

Compiling a layer takes seconds. So each layout is traced without activation checkpointing, the choices of checkpointing
are forecast from that trace, and only the winner is traced as it will run.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packing.engine.distributed.expert_parallel import splittable_experts
from packing.engine.layers.offload import OffloadSize
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step
from packing.engine.settings import AUTO, EngineSettings
from packing.model.isolation.probe import micro_batch_limit
from packing.objectives.base import Objective
from packing.planner.gpus import CAUTIOUS_MEMORY, Gpu
from packing.planner.timeline import Timeline
from packing.planner.tracer import Tracer

_LEAST_SPEED_UP = 1.01  # a larger micro-batch, or another layout, must be this much faster
_MOST_SLOWDOWN_OF_A_SPLIT = 1.25  # to gain headroom for a step that would fit without the split
_LEAST_SPEED_UP_OF_SPLIT_EXPERTS = 1.1  # they are timed with even routing, and really wait for the busiest rank
# Under FSDP with sequence parallelism the allocator holds more beside the tensors. With an 8B model at 131,072 tokens
# and no such room, it filled the card, and then waited for the GPU 80 times in a step to free its cache.
_GAPS_WITH_SPLIT_SEQUENCES = 1.06
_MOST_GPUS = 4096
_TRAINED_WEIGHT_BYTES = 16  # the weight, its gradient and two moments, in float32
_REFERENCE_WEIGHT_BYTES = 4


@dataclass(frozen=True)
class Choice:
    settings: EngineSettings  # with no `auto` left
    peak_memory: float  # of a step of full packs
    seconds_per_token: float  # in that step, on one rank
    has_lighter: bool = False  # whether other settings that were not ruled out would take less memory
    notices: tuple[str, ...] = ()
    host_memory: int = 0  # that each rank pins, for offloading
    idle_memory: float = 0  # the part of `peak_memory` that holds no tensor, such as that kept for FSDP's gradients

    @property
    def tensor_memory(self) -> float:
        """The peak that torch's allocator reports."""
        return self.peak_memory - self.idle_memory


def choose(
    blueprint: Blueprint,
    settings: EngineSettings,
    gpu: Gpu,
    dtype: str,
    ranks: int,
    limit: float,
    objective: Objective | None = None,
    teacher: Blueprint | None = None,
) -> Choice:
    """Resolve each `auto` of `settings`, so that tensors take at most `limit` bytes of a GPU."""
    tracer = Tracer(blueprint, settings, gpu, dtype, objective=objective, teacher=teacher)
    return Search(tracer, settings, limit_for_model(tracer, limit)).fastest(ranks)


def limit_for_model(tracer: Tracer, limit: float) -> float:
    """Leave more headroom for a model with scans. They pad short documents, and neither a trace nor the trial does."""
    if tracer.regroups_documents:
        return min(limit, CAUTIOUS_MEMORY * tracer.gpu.memory)
    return limit


class Search:
    def __init__(self, tracer: Tracer, asked: EngineSettings, limit: float) -> None:
        """`limit` is the most bytes that tensors may take on a GPU."""
        self.tracer = tracer
        self.limit = limit
        self.asked = asked.updated(compile=asked.compile is not False, may_run_eager=asked.compile == AUTO)
        self._trace = functools.cache(self._trace_fullest_step)
        # Added to the peak of each forecast that saves matmuls. The compiler drops any that backward does not need.
        self._forecast_correction = 0.0

        trained_bytes = _TRAINED_WEIGHT_BYTES
        if tracer.objective.holds_reference:
            trained_bytes += _REFERENCE_WEIGHT_BYTES
        self._unsharded_state_bytes = sum(
            weight.numel() * (trained_bytes if weight.requires_grad else min(weight.itemsize, tracer.dtype.itemsize))
            for weight in tracer.model.parameters()
        )
        if tracer.teacher:
            self._unsharded_state_bytes += tracer.teacher.weight_bytes

    def fastest(self, ranks: int) -> Choice:
        """Return the fastest settings that fit or, if none do, those that take the least memory."""
        forecast_limit = self.limit
        confirmed: list[Choice] = []
        while True:
            forecasts = self._forecasts(ranks, forecast_limit)
            lightest = _lightest(forecasts)
            best = _clearly_fastest(
                [choice for choice in forecasts if choice.peak_memory <= forecast_limit] or [lightest]
            )
            traced = self._choice_from(self._trace(best.settings, ranks), best.settings, ranks)
            is_offloading_untried = not any(choice.settings.offload for choice in forecasts) and bool(
                self._with_offloading(self._layouts(ranks)[-1], ranks)
            )
            has_lighter = best.peak_memory > lightest.peak_memory or is_offloading_untried
            if traced.peak_memory <= self.limit or not has_lighter:
                confirmed.append(replace(traced, has_lighter=has_lighter))

            forecast_error = traced.peak_memory - best.peak_memory
            has_room_to_save_more = best.settings.kept_products and forecast_error < -0.02 * self.limit
            if len(confirmed) == 1 and has_room_to_save_more and not self._forecast_correction:
                self._forecast_correction = forecast_error
            elif confirmed:
                break
            else:  # the forecast was too low, so aim below it
                forecast_limit = best.peak_memory - max(traced.peak_memory - self.limit, 0.01 * self.limit)

        best = min(confirmed, key=lambda choice: choice.seconds_per_token)
        notices = tuple(dict.fromkeys(self.tracer.notices))
        return replace(best, settings=self._eager_after_a_failure(best.settings), notices=notices)

    def fewest_gpus(self) -> int | None:
        """Return the fewest GPUs that fit: beyond one node, in whole nodes. None if no number would do."""
        fewest, unshardable_bytes = self._fewest_without_splits()
        split_could_help = unshardable_bytes > self.limit / 2 or splittable_experts(self.tracer.model)
        if not (self.asked.may_split and split_could_help):
            return fewest
        # Each try of a split compiles, so try only a few likely numbers.
        powers_of_two = [2**power for power in range(1, _MOST_GPUS.bit_length())]
        likely = [
            ranks
            for ranks in powers_of_two
            if ranks < (fewest or math.inf)
            and ranks % self._rank_multiple() == 0
            and self._state_bytes(self._layouts(ranks)[-1], ranks) < 0.9 * self.limit
        ]
        for ranks in likely[:3]:
            if _lightest(self._forecasts(ranks, self.limit)).peak_memory <= self.limit:
                return ranks
        return fewest

    def _fewest_without_splits(self) -> tuple[int | None, float]:
        """Return the fewest GPUs with no further split, and the bytes that did not shrink with more GPUs."""
        per_node = self.tracer.gpu.per_node
        multiple = self._rank_multiple()
        unshardable_bytes = 0.0
        for ranks in range(multiple, _MOST_GPUS + 1, multiple):
            if ranks > per_node and ranks % per_node:
                continue
            layout = self._layouts(ranks)[-1]
            state_bytes = self._state_bytes(layout, ranks)
            if state_bytes + unshardable_bytes > self.limit:
                continue
            settings = layout.updated(forward_tokens=self._micro_batch_sizes(layout, ranks)[0])
            *_, lightest = self._checkpointing_choices(settings, ranks, limit=0)
            if lightest.peak_memory > self.limit and (offloading := self._with_offloading(settings, ranks)):
                lightest = _lightest([lightest, *self._checkpointing_choices(offloading, ranks, limit=0)])
            if lightest.peak_memory <= self.limit:
                return ranks, unshardable_bytes
            if self.asked.shard_group or self.asked.sharding == "ddp":  # more GPUs would only be replicas
                return None, lightest.peak_memory - state_bytes
            unshardable_bytes = 0.95 * (lightest.peak_memory - state_bytes) if layout.sharded else 0
        return None, unshardable_bytes

    def _rank_multiple(self) -> int:
        return math.lcm(self.asked.sequence_parallel, self.asked.expert_parallel, self.asked.shard_group or 1)

    def _forecasts(self, ranks: int, limit: float) -> list[Choice]:
        """Forecast the choices worth comparing. Offloading is among them only if nothing else fits."""
        choices = self._forecasts_as_asked(ranks, limit)
        layouts = [self._layouts(ranks)[-1], *self._split_layouts(ranks)]
        for layout in layouts:
            if _lightest(choices).peak_memory > limit and (offloading := self._with_offloading(layout, ranks)):
                choices += self._choices_of(offloading, ranks, limit)
        return choices

    def _with_offloading(self, layout: EngineSettings, ranks: int) -> EngineSettings | None:
        """Switch offloading on. None if the config or the host's memory forbids that, or the weights fill the GPU."""
        if not layout.may_offload or self._state_bytes(layout, ranks) >= self.limit:
            return None
        settings = layout.updated(offload=True, forward_tokens=self._micro_batch_sizes(layout, ranks)[0])
        return settings if self._host_bytes(settings) <= settings.host_memory else None

    def _host_bytes(self, settings: EngineSettings) -> int:
        return OffloadSize.of(self.tracer.model, settings, self.tracer.dtype).total_bytes if settings.offload else 0

    def _forecasts_as_asked(self, ranks: int, limit: float) -> list[Choice]:
        """Forecast the choices that leave `offload` as it is. Sequences are split only if nothing else fits."""
        choices = [choice for layout in self._layouts(ranks) for choice in self._choices_of(layout, ranks, limit)]
        lightest = _lightest(choices)
        if lightest.peak_memory <= limit:
            return choices + self._faster_with_split_experts(choices, ranks, limit)
        # Where the weights fill the GPU, slicing a sequence frees little, and leaves too few tokens for each rank.
        slowest = math.inf
        if lightest.peak_memory < 0.9 * self.tracer.gpu.memory:
            slowest = _MOST_SLOWDOWN_OF_A_SPLIT * lightest.seconds_per_token
        for layout in self._split_layouts(ranks):
            split_choices = list(self._choices_of(layout, ranks, limit))
            bound = slowest if layout.sequence_parallel > 1 else math.inf
            if any(choice.peak_memory <= limit and choice.seconds_per_token < bound for choice in split_choices):
                return choices + split_choices
            choices += [
                choice
                for choice in split_choices
                if choice.peak_memory < lightest.peak_memory and choice.seconds_per_token < lightest.seconds_per_token
            ]
        return choices

    def _faster_with_split_experts(self, choices: list[Choice], ranks: int, limit: float) -> list[Choice]:
        """Where the weights are sharded anyway, sending tokens to the experts may beat gathering the experts."""
        best = _clearly_fastest([choice for choice in choices if choice.peak_memory <= limit])
        if not best.settings.sharded or best.settings.expert_parallel > 1:
            return []
        return [
            choice
            for layout in self._split_layouts(ranks)
            if layout.expert_parallel > 1
            for choice in self._choices_of(layout, ranks, limit)
            if choice.seconds_per_token * _LEAST_SPEED_UP_OF_SPLIT_EXPERTS < best.seconds_per_token
        ]

    def _layouts(self, ranks: int) -> list[EngineSettings]:
        """Return the ways of sharding to try. The last takes the least memory."""
        asked = self.asked
        per_node = self.tracer.gpu.per_node
        if asked.sharding != AUTO:
            return [asked]
        if asked.needs_fsdp:
            return [asked.updated(sharding="fsdp")]
        replicated = [asked.updated(sharding="ddp")]
        if ranks == 1:
            return replicated
        if ranks > per_node > 1 and ranks % per_node == 0:  # only the gradients' all-reduce then leaves a node
            replicated.append(asked.updated(sharding="fsdp", shard_group=per_node))
        may_fit = [layout for layout in replicated if self._state_bytes(layout, ranks) < self.limit]
        return [*may_fit, asked.updated(sharding="fsdp")]

    def _split_layouts(self, ranks: int) -> Iterator[EngineSettings]:
        """Yield the splits: the experts, or each sequence, spread over as much of a node as divides."""
        layout = self._layouts(ranks)[-1]
        if self._state_bytes(layout, ranks) >= self.limit:
            return
        in_node = math.gcd(ranks, self.tracer.gpu.per_node)
        experts = splittable_experts(self.tracer.model) or 1
        sizes = {
            "expert_parallel": math.gcd(in_node, layout.shard_group or ranks, experts) if layout.sharded else 1,
            "sequence_parallel": 1 if self.tracer.regroups_documents else in_node,
        }
        for key in layout.may_split:
            if sizes[key] > 1:
                yield layout.updated(**{key: sizes[key]})

    def _state_bytes(self, layout: EngineSettings, ranks: int) -> float:
        """Return one rank's weights, gradients and optimizer state, by arithmetic."""
        shards = (layout.shard_group or ranks) if layout.sharded else 1
        return self._unsharded_state_bytes / shards

    def _micro_batch_sizes(self, layout: EngineSettings, ranks: int) -> list[int | None]:
        """Return values of `forward_tokens` that divide a rank's packs evenly, smallest first."""
        if layout.forward_tokens != AUTO:
            return [layout.forward_tokens]
        packs = layout.packs_per_rank(ranks)
        most_tokens = min(micro_batch_limit(model.config.get_text_config()) for model in self.tracer.models)
        if layout.offload:
            packs = 1  # more would pin more of the host's memory, and gain nothing
        micro_batch_counts = {math.ceil(packs / 2**power) for power in range(packs.bit_length() + 1)}
        least = layout.limits.example_tokens(layout.seq_len)  # a smaller size would save no memory
        sizes = sorted({max(math.ceil(packs / count) * layout.seq_len, least) for count in micro_batch_counts})
        return [size for size in sizes if size == least or size <= most_tokens]

    def _choices_of(self, layout: EngineSettings, ranks: int, limit: float) -> Iterator[Choice]:
        """Yield a layout's lightest choice, and the fastest that fits at each micro-batch size, while growing pays."""
        previous_seconds = math.inf
        for number, size in enumerate(self._micro_batch_sizes(layout, ranks)):
            choices = list(self._checkpointing_choices(layout.updated(forward_tokens=size), ranks, limit))
            fitting = [self._gather_layers(choice, ranks, limit) for choice in choices if choice.peak_memory <= limit]
            best = min(fitting, key=lambda choice: choice.seconds_per_token, default=None)
            if best:
                yield best
            if number == 0:
                yield choices[-1]
            divides_groups = self.tracer.sharing and (size or 0) < layout.limits.packs_worth_joining * layout.seq_len
            if best is None or (best.seconds_per_token * _LEAST_SPEED_UP > previous_seconds and not divides_groups):
                return
            previous_seconds = best.seconds_per_token

    def _checkpointing_choices(self, settings: EngineSettings, ranks: int, limit: float) -> Iterator[Choice]:
        """Yield forecasts from no activation checkpointing down to full, as far as the settings allow."""
        if settings.offload:
            yield self._forecast(settings.updated(activation_checkpointing=True), ranks)
            return
        asked = settings.activation_checkpointing
        if asked in (AUTO, False):
            yield self._forecast(settings.updated(activation_checkpointing=False), ranks)
        if asked in (AUTO, "selective"):
            yield from self._selective_choices(settings, ranks, limit)
        if asked in (AUTO, True):
            yield self._forecast(settings.updated(activation_checkpointing=True), ranks)

    def _selective_choices(self, settings: EngineSettings, ranks: int, limit: float) -> Iterator[Choice]:
        """Yield forecasts that save ever fewer matmuls, and then one that recomputes just enough layers whole."""
        matmuls = self._trace(settings.updated(activation_checkpointing=False), ranks).savable_matmuls()

        def priority(number: int) -> tuple[float, float]:
            """Sort by the most work saved for a byte, and then by size."""
            matmul = matmuls[number]
            return -matmul.flops / matmul.output_bytes, matmul.output_bytes

        by_priority = sorted(range(len(matmuls)), key=priority)
        selective = settings.updated(activation_checkpointing="selective")
        for count in range(len(matmuls), 0, -1):
            yield self._forecast(selective.updated(kept_products=tuple(sorted(by_priority[:count]))), ranks)
        attention_only = self._forecast(selective.updated(kept_products=()), ranks)
        yield attention_only

        depth = self.tracer.depth
        full = self._forecast(settings.updated(activation_checkpointing=True), ranks)
        excess = attention_only.peak_memory - limit
        most_saved = attention_only.peak_memory - full.peak_memory
        whole_layers = min(depth, math.ceil(depth * excess / max(most_saved, 1)))
        full_comes_next = whole_layers == depth and settings.activation_checkpointing == AUTO
        if whole_layers > 0 and not full_comes_next:
            yield self._forecast(attention_only.settings.updated(whole_layers=whole_layers), ranks)

    def _gather_layers(self, choice: Choice, ranks: int, limit: float) -> Choice:
        """Spend the memory that is left on keeping layers gathered. Time and memory are linear in their number."""
        if not choice.settings.sharded or ranks == 1:
            return choice
        depth = self.tracer.depth
        all_gathered = self._forecast(choice.settings.updated(gathered_layers=depth), ranks)
        added_memory = all_gathered.peak_memory - choice.peak_memory
        added_seconds = all_gathered.seconds_per_token - choice.seconds_per_token
        layers = min(depth, int(depth * (limit - choice.peak_memory) / max(added_memory, 1)))
        if not layers:
            return choice
        return Choice(
            settings=choice.settings.updated(gathered_layers=layers),
            peak_memory=choice.peak_memory + added_memory * layers / depth,
            seconds_per_token=choice.seconds_per_token + added_seconds * layers / depth,
        )

    def _forecast(self, settings: EngineSettings, ranks: int) -> Choice:
        """Estimate these settings from their trace without activation checkpointing."""
        if settings.offload:  # its sliced MLPs have nothing in common with that trace
            return self._choice_from(self._trace(settings, ranks), settings, ranks)
        plain = settings.updated(activation_checkpointing=False, kept_products=None, whole_layers=0)
        forecast = self._choice_from(self._trace(plain, ranks).with_checkpointing(settings), settings, ranks)
        if settings.kept_products:
            return replace(forecast, peak_memory=forecast.peak_memory + self._forecast_correction)
        return forecast

    def _choice_from(self, timeline: Timeline, settings: EngineSettings, ranks: int) -> Choice:
        estimate = self.tracer.estimate(timeline)
        tokens = sum(len(packs.ids) for packs in fullest_step(settings, ranks)) / settings.sequence_parallel
        if self.tracer.sharing:  # a larger micro-batch joins the parts of a group again
            tokens /= settings.limits.division_cost(settings.micro_batch_tokens / settings.seq_len)
        peak = timeline.peak_beside_gradients() if settings.sharded else estimate.peak_memory
        if settings.sharded and settings.sequence_parallel > 1:
            peak = round(peak * _GAPS_WITH_SPLIT_SEQUENCES)
        return Choice(
            settings,
            peak_memory=peak,
            seconds_per_token=estimate.step_s / tokens,
            host_memory=self._host_bytes(settings),
            idle_memory=peak - estimate.peak_memory,
        )

    def _trace_fullest_step(self, settings: EngineSettings, ranks: int) -> Timeline:
        return self.tracer.trace(self._eager_after_a_failure(settings), ranks, fullest_step(settings, ranks))

    def _eager_after_a_failure(self, settings: EngineSettings) -> EngineSettings:
        """Turn `compile=auto` off once it has met a graph break."""
        if self.tracer.notices and settings.may_run_eager:
            return settings.updated(compile=False)
        return settings


def _lightest(choices: list[Choice]) -> Choice:
    return min(choices, key=lambda choice: choice.peak_memory)


def _clearly_fastest(choices: list[Choice]) -> Choice:
    """Return the fastest choice, where a later one wins only by a clear margin."""
    best = choices[0]
    for choice in choices[1:]:
        if choice.seconds_per_token * _LEAST_SPEED_UP < best.seconds_per_token:
            best = choice
    return best
