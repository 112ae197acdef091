"""The learning rate of each step, and when the run ends."""

import math
from dataclasses import dataclass, replace
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.config.schema import TrainConfig
from packing.core.stages import stages_of, value_at
from packing.stream.cursor import Cursor
from packing.stream.read.forecast import Forecast, forecast
from packing.stream.spec import StreamSpec
from packing.stream.version1.windows import Windows

_FEW_STEPS = 100


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps: int
    estimated: bool  # whether `steps` comes from the sample, not from max_steps
    warmup: int
    pack_tokens: float = 0  # estimated
    in_tokens: tuple[float, float] | None = None  # where it follows tokens: the lengths of warm-up, and of wsd's decay
    branched_at: int = 0  # a step

    def rate(self, before: Cursor) -> float:
        """Of the step that follows the cursor. Steps past an estimate keep the last rate, which is above zero."""
        config, step = self.config, before.step + 1
        again = min((step - self.branched_at) / config.rewarmup, 1) if config.rewarmup else 1
        if self.in_tokens and config.warmup < 1:
            if before.tokens < self.in_tokens[0]:
                after = before.tokens + value_at(config.packs_per_step, before.tokens) * self.pack_tokens
                return config.lr * min(after / self.in_tokens[0], 1) * again
        elif step <= self.warmup:
            return config.lr * step / self.warmup * again
        done = self._decayed(step, before.tokens)
        shape = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(config.schedule, 1 - done)
        return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * shape) * again

    def _decayed(self, step: int, tokens: int) -> float:
        config = self.config
        if self.in_tokens and config.max_tokens:
            length = max(config.max_tokens - self.in_tokens[0], 1)
            length = min(self.in_tokens[1], length) if config.schedule == "wsd" else length
            return min(max(1 - (config.max_tokens - tokens) / length, 0), 1)
        decay = max(self.steps - self.warmup, 1)
        if config.schedule == "wsd":
            decay = min(_in_steps(config.decay, self.steps) + 1, decay)
        end = max(self.steps, self.warmup + 1)
        return max(min(step, end) - 1 - (end - decay), 0) / decay

    def to_json(self, cursor: Cursor) -> dict[str, Any]:
        saved = {"steps": self.steps, "warmup": self.warmup, "next_rate": self.rate(cursor)}
        saved |= {"in_tokens": self.in_tokens} if self.in_tokens else {}  # type: ignore[dict-item]
        return saved | ({"branched_at": self.branched_at} if self.config.rewarmup else {})

    def continued(self, saved: dict[str, Any], was: dict[str, Any], cursor: Cursor, branch: bool) -> "Schedule":
        """A warm-up keeps its length in a longer run, and so does a decay in larger steps."""
        warmup, in_tokens, same_warmup = self.warmup, self.in_tokens, was["warmup"] == self.config.warmup
        if in_tokens:
            before = saved.get("in_tokens") or (saved["warmup"] * cursor.tokens / cursor.step, in_tokens[1])
            same_decay = was["decay"] == self.config.decay >= 1
            in_tokens = (before if same_warmup else in_tokens)[0], (before if same_decay else in_tokens)[1]
        branched_at = cursor.step if branch else saved.get("branched_at", cursor.step)
        return replace(
            self, warmup=saved["warmup"] if same_warmup else warmup, in_tokens=in_tokens, branched_at=branched_at
        )

    def __str__(self) -> str:
        length = f"about {self.steps:,} steps (an estimate)" if self.estimated else f"{self.steps:,} steps"
        length = f"{self.config.max_tokens:,} tokens, in {length}" if self.in_tokens else length
        return f"{self.config.schedule} over {length}, {self.warmup:,} of warm-up, peak {self.config.lr:g}"


@dataclass(frozen=True)
class Pace:
    """Between steps and tokens, under a ramp of the batch size."""

    config: TrainConfig
    pack_tokens: float

    @classmethod
    def of(cls, config: TrainConfig, spec: StreamSpec) -> "Pace":
        return cls(config, spec.epoch.tokens / spec.epoch.packs if spec.epoch.packs else spec.config.seq_len)

    def _stretches(self, start: float) -> list[tuple[float, float, float]]:
        """From `start` on: where each begins and ends, and the tokens of its steps."""
        stages = stages_of(self.config.packs_per_step)
        ends = [*(at for at, _ in stages[1:]), math.inf]
        return [(max(a, start), b, n * self.pack_tokens) for (a, n), b in zip(stages, ends, strict=True) if b > start]

    def steps(self, start: float, stop: float) -> float:
        return round(sum(max(min(b, stop) - a, 0) / size for a, b, size in self._stretches(start)), 6)

    def tokens(self, start: float, steps: float) -> float:
        for a, b, size in self._stretches(start):
            if a + steps * size <= b:
                break
            steps -= (b - a) / size
        return a + steps * size


def forecast_run(config: TrainConfig, spec: StreamSpec, start: Cursor) -> Forecast:
    by_steps = config.max_steps and Pace.of(config, spec).tokens(start.tokens, config.max_steps - start.step)
    tokens = min(config.max_tokens or math.inf, by_steps or math.inf)
    if part := (config.epochs or 0) % 1:
        whole = math.floor(config.epochs or 0)
        before = (
            forecast(spec.sources, spec.estimates, whole, start=start).tokens if whole > start.address.epoch else None
        )
        before = start.tokens - start.epoch_part * spec.epoch.tokens if before is None else before
        tokens = min(tokens, before + part * spec.epoch.tokens)
    return forecast(spec.sources, spec.estimates, config.epoch_limit, tokens, start)


def make_schedule(config: TrainConfig, spec: StreamSpec, start: Cursor, may_follow_tokens: bool) -> Schedule:
    """`start`: where the run or the branch began."""
    pace = Pace.of(config, spec)
    to_end, to_tokens = _steps_to_limits(config, spec, start, pace)
    steps = int(max(1, min(to_end, to_tokens, config.max_steps or math.inf)))
    schedule = Schedule(config, steps, steps != config.max_steps, _in_steps(config.warmup, steps), pace.pack_tokens)
    if not (may_follow_tokens and config.max_tokens and schedule.estimated and to_tokens <= steps):
        return schedule
    warmup = config.warmup * config.max_tokens if config.warmup < 1 else pace.tokens(0, schedule.warmup)
    last = value_at(config.packs_per_step, config.max_tokens) * pace.pack_tokens
    decay = (config.decay * config.max_tokens if config.decay < 1 else config.decay * last) + last
    warmup_steps = math.ceil(pace.steps(0, warmup)) if config.warmup < 1 else schedule.warmup
    return replace(schedule, warmup=warmup_steps, in_tokens=(warmup, decay))


def _steps_to_limits(config: TrainConfig, spec: StreamSpec, start: Cursor, pace: Pace) -> tuple[float, float]:
    """To where the epochs or the sources end, and to max_tokens. An epoch's last step is short, and counts whole."""
    epochs, most = config.epoch_limit, config.max_tokens
    if isinstance(spec.plan, Windows) and isinstance(config.packs_per_step, int):
        limits = [spec.plan.plan.steps(config.packs_per_step, *each) for each in ((epochs, None), (None, most))]
        return min(limits[0], default=math.inf), min(limits[1], default=math.inf)

    def steps_until(epoch: int | None) -> float:
        ahead = forecast(spec.sources, spec.estimates, epoch, start=start)
        if math.isinf(ahead.tokens) or not ahead.packs:
            return ahead.packs
        return Pace(config, (ahead.tokens - start.tokens) / ahead.packs).steps(start.tokens, ahead.tokens)

    first, every = steps_until(start.address.epoch + 1), steps_until(epochs)
    later = max((epochs or 0) - start.address.epoch - 1, 1)
    to_end = every if math.isinf(every) else math.ceil(first) + later * math.ceil(round((every - first) / later, 6))
    if part := (config.epochs or 0) % 1:
        to_end = max(math.ceil(to_end - (1 - part) * spec.epoch.packs / config.most_packs - 0.5), 1)
    each_epoch = max(spec.epoch.packs / config.most_packs, 1e-9)
    to_tokens = (
        math.ceil(round(pace.steps(start.tokens, most) * math.ceil(each_epoch) / each_epoch, 6)) if most else math.inf
    )
    if most and math.isfinite(every):  # tokens say more exactly which comes first
        reached = forecast(spec.sources, spec.estimates, epochs, most, start).tokens >= most
        to_tokens = min(to_tokens, to_end) if reached else math.inf
    return start.step + to_end, start.step + to_tokens


def _in_steps(amount: float, steps: int) -> int:
    """Below 1, an amount is a share of the run."""
    return math.ceil(round(amount * steps, 6)) if amount < 1 else round(amount)


def limit_reached(config: TrainConfig, cursor: Cursor, stale: int = 0) -> str | None:
    """The key that ends the run at this cursor, if one does. `stale`: evaluations since the best."""
    for key, limit, done in (
        ("max_steps", config.max_steps, cursor.step),
        ("max_tokens", config.max_tokens, cursor.tokens),
        ("epochs", config.epochs or config.epoch_limit, cursor.address.epoch + min(cursor.epoch_part, 1 - 1e-9)),
        ("early_stopping", config.early_stopping, stale),
    ):
        if limit is not None and done >= limit:
            return f"train.{key}={limit}"
    return "every source's max_epochs" if cursor.address.ended else None


def has_finished(config: TrainConfig, checkpoint: Checkpoint) -> str | None:
    return limit_reached(config, checkpoint.cursor, checkpoint.record["history"].get("stale", 0))


def describe_batch(config: TrainConfig, spec: StreamSpec) -> tuple[float, float]:
    """The rows and the tokens of a step, estimated."""
    packs = max(spec.epoch.packs / config.most_packs, 1)
    return spec.epoch.rows / packs, spec.epoch.tokens / packs


def batch_warnings(config: TrainConfig, steps: int, examples: float) -> list[str]:
    if steps >= _FEW_STEPS or steps == config.max_steps:
        return []
    return [
        f"The run has only {steps} steps, each of about {examples:,.0f} examples. A learning rate that was tuned for "
        "fewer examples a step expects more updates: lower train.packs_per_step or data.seq_len, or raise train.epochs."
    ]
