"""Estimating how long a run is, in steps and in tokens, from the sample of its data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from packing.config.train import TrainConfig
from packing.core.stages import stages_of
from packing.stream.cursor import Cursor
from packing.stream.read.forecast import Forecast, forecast_reading
from packing.stream.spec import StreamSpec

_FEW_STEPS = 100


class _Stretch(NamedTuple):
    """A range of the run's tokens in which the batch size is constant."""

    start: float
    stop: float
    step_tokens: float


@dataclass(frozen=True)
class Pace:
    """Converts between steps and tokens, also under a ramp of the batch size."""

    config: TrainConfig
    pack_tokens: float  # the estimated tokens in a pack

    @classmethod
    def of(cls, config: TrainConfig, spec: StreamSpec) -> "Pace":
        if not spec.epoch.packs:
            return cls(config, spec.packing.seq_len)
        return cls(config, spec.epoch.tokens / spec.epoch.packs)

    def steps(self, start: float, stop: float) -> float:
        """Return the number of steps between two token counts."""
        steps = sum(
            max(min(stretch.stop, stop) - stretch.start, 0) / stretch.step_tokens for stretch in self._stretches(start)
        )
        return round(steps, 6)

    def tokens(self, start: float, steps: float) -> float:
        """Return the token count that is reached so many steps after the token count `start`."""
        for stretch in self._stretches(start):
            if stretch.start + steps * stretch.step_tokens <= stretch.stop:
                break
            steps -= (stretch.stop - stretch.start) / stretch.step_tokens
        return stretch.start + steps * stretch.step_tokens

    def _stretches(self, start: float) -> list[_Stretch]:
        """List the stretches from the token count `start` on. The last has no end."""
        stages = stages_of(self.config.packs_per_step)
        stops = [*(stage_start for stage_start, _ in stages[1:]), math.inf]
        return [
            _Stretch(max(stage_start, start), stop, packs * self.pack_tokens)
            for (stage_start, packs), stop in zip(stages, stops, strict=True)
            if stop > start
        ]


def forecast_run(config: TrainConfig, spec: StreamSpec, start: Cursor) -> Forecast:
    """Forecast what the run will read from `start` up to the first of its limits."""
    token_limit = config.max_tokens or math.inf
    if config.max_steps:
        token_limit = min(token_limit, Pace.of(config, spec).tokens(start.tokens, config.max_steps - start.step))

    whole_epochs, part_of_epoch = divmod(config.epochs or 0, 1)
    if part_of_epoch:
        if whole_epochs > start.address.epoch:
            last_epoch_start = forecast_reading(spec.sources, spec.estimates, int(whole_epochs), start=start).tokens
        else:
            last_epoch_start = start.tokens - start.epoch_part * spec.epoch.tokens
        token_limit = min(token_limit, last_epoch_start + part_of_epoch * spec.epoch.tokens)
    return forecast_reading(spec.sources, spec.estimates, config.epoch_limit, token_limit, start)


class LastSteps(NamedTuple):
    """The estimated step at which the run reaches each kind of limit. Infinite if it never does."""

    by_data: float  # the epochs end, or the sources are exhausted
    by_tokens: float  # train.max_tokens


def estimate_last_steps(config: TrainConfig, spec: StreamSpec, start: Cursor) -> LastSteps:
    """Estimate where a run that begins at `start` ends. An epoch's last step is short, but counts as a whole one."""
    epochs = config.epoch_limit
    steps_in_all_epochs = _steps_until_epoch(config, spec, start, epochs)
    by_data = steps_in_all_epochs
    if math.isfinite(steps_in_all_epochs):
        steps_in_first_epoch = _steps_until_epoch(config, spec, start, start.address.epoch + 1)
        later_epochs = max((epochs or 0) - start.address.epoch - 1, 1)
        steps_per_later_epoch = round((steps_in_all_epochs - steps_in_first_epoch) / later_epochs, 6)
        by_data = math.ceil(steps_in_first_epoch) + later_epochs * math.ceil(steps_per_later_epoch)
    if part_of_epoch := (config.epochs or 0) % 1:
        steps_left_out = (1 - part_of_epoch) * spec.epoch.packs / config.most_packs
        by_data = max(math.ceil(by_data - steps_left_out - 0.5), 1)

    by_tokens = math.inf
    if config.max_tokens:
        full_steps = Pace.of(config, spec).steps(start.tokens, config.max_tokens)
        full_steps_per_epoch = max(spec.epoch.packs / config.most_packs, 1e-9)
        by_tokens = math.ceil(round(full_steps * math.ceil(full_steps_per_epoch) / full_steps_per_epoch, 6))
        if math.isfinite(steps_in_all_epochs):  # tokens say more exactly than rounded steps which limit comes first
            ahead = forecast_reading(spec.sources, spec.estimates, epochs, config.max_tokens, start)
            by_tokens = min(by_tokens, by_data) if ahead.tokens >= config.max_tokens else math.inf
    return LastSteps(by_data=start.step + by_data, by_tokens=start.step + by_tokens)


def _steps_until_epoch(config: TrainConfig, spec: StreamSpec, start: Cursor, epoch: int | None) -> float:
    """Estimate the steps from `start` until this many epochs have ended; or with None, until the sources have."""
    ahead = forecast_reading(spec.sources, spec.estimates, epoch, start=start)
    if math.isinf(ahead.tokens) or not ahead.packs:
        return ahead.packs
    pack_tokens = (ahead.tokens - start.tokens) / ahead.packs
    return Pace(config, pack_tokens).steps(start.tokens, ahead.tokens)


def describe_batch(config: TrainConfig, spec: StreamSpec) -> tuple[float, float]:
    """Return the estimated examples and tokens of a step."""
    steps_per_epoch = max(spec.epoch.packs / config.most_packs, 1)
    return spec.epoch.rows * spec.epoch.examples_per_row / steps_per_epoch, spec.epoch.tokens / steps_per_epoch


def batch_warnings(config: TrainConfig, steps: int, examples: float) -> list[str]:
    """Warn if packing leaves so few steps that a learning rate from an unpacked recipe would train too little."""
    if steps >= _FEW_STEPS or steps == config.max_steps:
        return []
    return [
        f"The run has only {steps} steps, each of about {examples:,.0f} examples. A learning rate that was tuned for "
        "fewer examples a step expects more updates: lower train.packs_per_step or data.seq_len, or raise train.epochs."
    ]
