"""The learning rate schedule: a warm-up and a decay, counted in steps or, under train.max_tokens, in tokens."""

import math
from dataclasses import dataclass, replace

from packing.checkpoint.record import Record, ScheduleRecord
from packing.config.train import TrainConfig
from packing.core.stages import value_at
from packing.stream.cursor import Cursor
from packing.stream.spec import StreamSpec
from packing.training.job.run_length import Pace, estimate_last_steps


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps: int
    warmup: int  # in steps
    pack_tokens: float = 0  # the estimated tokens in a pack
    in_tokens: tuple[float, float] | None = None  # if it follows tokens: the lengths of the warm-up and of wsd's decay
    branched_at: int = 0  # the step after which train.rewarmup begins
    fixed: bool = False  # see `ScheduleRecord`

    @property
    def estimated(self) -> bool:
        """Whether `steps` is estimated from the data, and not given by train.max_steps."""
        return self.steps != self.config.max_steps

    def rate(self, before: Cursor) -> float:
        """Return the learning rate of the step that follows the cursor.

        Steps past an estimated end keep the last step's rate, which is above zero.
        """
        config = self.config
        step = before.step + 1
        rewarmup = min((step - self.branched_at) / config.rewarmup, 1) if config.rewarmup else 1

        if self.in_tokens and config.warmup < 1:  # the warm-up is a share of train.max_tokens
            warmup_tokens, _ = self.in_tokens
            if before.tokens < warmup_tokens:
                tokens_after = before.tokens + value_at(config.packs_per_step, before.tokens) * self.pack_tokens
                return config.lr * min(tokens_after / warmup_tokens, 1) * rewarmup
        elif step <= self.warmup:
            return config.lr * step / self.warmup * rewarmup

        decayed = self._share_decayed(step, before.tokens)
        if config.schedule == "constant":
            height = 1.0
        elif config.schedule == "cosine":
            height = (1 + math.cos(math.pi * decayed)) / 2
        else:
            height = 1 - decayed
        return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * height) * rewarmup

    def _share_decayed(self, step: int, tokens_before: int) -> float:
        """Return how much of the decay lies before this step, from 0 to 1."""
        config = self.config
        if self.in_tokens and config.max_tokens:
            warmup_tokens, wsd_decay_tokens = self.in_tokens
            decay_tokens = max(config.max_tokens - warmup_tokens, 1)
            if config.schedule == "wsd":
                decay_tokens = min(wsd_decay_tokens, decay_tokens)
            return min(max(1 - (config.max_tokens - tokens_before) / decay_tokens, 0), 1)

        decay_steps = max(self.steps - self.warmup, 1)
        if config.schedule == "wsd":  # one more, since a decay's first step still has the peak rate
            decay_steps = min(_in_steps(config.decay, self.steps) + 1, decay_steps)
        last_step = max(self.steps, self.warmup + 1)
        steps_before_decay = last_step - decay_steps
        return max(min(step, last_step) - 1 - steps_before_decay, 0) / decay_steps

    def record(self, cursor: Cursor) -> ScheduleRecord:
        """Return what a checkpoint at this cursor stores of the schedule."""
        return ScheduleRecord(
            steps=self.steps,
            warmup=self.warmup,
            next_rate=self.rate(cursor),
            in_tokens=self.in_tokens,
            branched_at=self.branched_at if self.config.rewarmup else None,
            fixed=self.fixed,
        )

    def __str__(self) -> str:
        length = f"about {self.steps:,} steps (an estimate)" if self.estimated else f"{self.steps:,} steps"
        if self.in_tokens:
            length = f"{self.config.max_tokens:,} tokens, in {length}"
        return f"{self.config.schedule} over {length}, {self.warmup:,} of warm-up, peak {self.config.lr:g}"


def make_schedule(config: TrainConfig, spec: StreamSpec, start: Cursor, may_follow_tokens: bool = True) -> Schedule:
    """Make the schedule of a run or a branch that begins at `start`. It follows tokens if train.max_tokens ends it."""
    pace = Pace.of(config, spec)
    last_steps = estimate_last_steps(config, spec, start)
    steps = int(max(1, min(last_steps.by_data, last_steps.by_tokens, config.max_steps or math.inf)))
    schedule = Schedule(config, steps, warmup=_in_steps(config.warmup, steps), pack_tokens=pace.pack_tokens)
    ends_by_tokens = schedule.estimated and last_steps.by_tokens <= steps
    if not (may_follow_tokens and config.max_tokens and ends_by_tokens):
        return schedule

    if config.warmup < 1:
        warmup_tokens = config.warmup * config.max_tokens
        schedule = replace(schedule, warmup=math.ceil(pace.steps(0, warmup_tokens)))
    else:
        warmup_tokens = pace.tokens(0, schedule.warmup)
    last_step_tokens = value_at(config.packs_per_step, config.max_tokens) * pace.pack_tokens
    decay_tokens = config.decay * (config.max_tokens if config.decay < 1 else last_step_tokens)
    # One step more, since a decay's first step still has the peak rate.
    return replace(schedule, in_tokens=(warmup_tokens, decay_tokens + last_step_tokens))


def continue_schedule(
    config: TrainConfig, spec: StreamSpec, start: Cursor, record: Record, *, branch: bool, same_stream: bool
) -> Schedule:
    """Make the schedule of a run that resumes or branches from `record`. `start` is where the run or branch began.

    A warm-up keeps its length in a longer run, and a decay of so many steps keeps its length under larger steps.
    """
    saved = record.schedule
    cursor = record.cursor
    before = record.settings
    same_step_size = (
        before.train.packs_per_step == config.packs_per_step and before.data.seq_len == spec.packing.seq_len
    )
    same_limits = _limits_of(before.train) == _limits_of(config)
    # An estimate from where a branch begins would differ from its parent's, even if all its steps are the same.
    skips_no_step = start.address == cursor.address and start.pack == cursor.pack
    has_parents_steps = branch and same_stream and same_limits and skips_no_step
    fixed = (saved.fixed or has_parents_steps) and same_step_size
    counts_steps = fixed and not saved.in_tokens and isinstance(config.packs_per_step, int)
    schedule = make_schedule(config, spec, start, may_follow_tokens=not counts_steps)

    keeps_length = fixed and same_stream and same_limits
    if keeps_length and saved.in_tokens:
        schedule = replace(schedule, steps=saved.steps, in_tokens=schedule.in_tokens or saved.in_tokens)
    elif keeps_length:
        schedule = replace(schedule, steps=saved.steps, warmup=_in_steps(config.warmup, saved.steps), in_tokens=None)

    same_warmup = before.train.warmup == config.warmup
    if same_warmup:
        schedule = replace(schedule, warmup=saved.warmup)
    if schedule.in_tokens:
        warmup_tokens, decay_tokens = schedule.in_tokens
        if same_warmup and saved.in_tokens:
            warmup_tokens = saved.in_tokens[0]
        elif same_warmup:  # it was counted in steps until now
            warmup_tokens = saved.warmup * cursor.tokens / cursor.step
        if saved.in_tokens and before.train.decay == config.decay and (config.decay >= 1 or keeps_length):
            decay_tokens = saved.in_tokens[1]
        schedule = replace(schedule, in_tokens=(warmup_tokens, decay_tokens))

    branched_at = cursor.step if branch or saved.branched_at is None else saved.branched_at
    return replace(schedule, branched_at=branched_at, fixed=fixed)


def describe_schedule_change(record: Record, schedule: Schedule) -> str | None:
    """Tell the user how the schedule differs from the one in `record`, if it does."""
    saved = record.schedule
    sentences = []
    if schedule.steps != saved.steps:
        sentences.append(f"The schedule was {saved.steps:,} steps long and is now {schedule.steps:,}.")
    old_rate = f"{saved.next_rate:.3g}"
    new_rate = f"{schedule.rate(record.cursor):.3g}"
    if new_rate != old_rate:
        sentences.append(f"The learning rate of step {record.cursor.step + 1:,} changes from {old_rate} to {new_rate}.")
    return " ".join(sentences) or None


def _limits_of(config: TrainConfig) -> tuple[float | None, ...]:
    return config.epochs or config.epoch_limit, config.max_steps, config.max_tokens


def _in_steps(amount: float, run_steps: int) -> int:
    """Turn train.warmup or train.decay into steps. Below 1, it is a share of the run."""
    if amount < 1:
        return math.ceil(round(amount * run_steps, 6))
    return round(amount)
