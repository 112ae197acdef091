"""Callbacks on the run's own speed: the measured figures beside the planned ones, and a profiler's trace."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from packing.checkpoint.run_folder import PROFILE
from packing.core.errors import brief
from packing.engine.phases import naming_phases
from packing.training.callbacks.builtin import TrainerState, WorkerCallback

_MEASURED_STEPS = 5
_NOTABLE_DATA_WAIT = 0.05  # of the steps' time
_PROFILED_STEPS = 3  # for `train.profile=true`
_STEPS_BEFORE_A_PROFILE = 2


class SpeedReport(WorkerCallback):
    """Says once how fast the steps are, and how much memory they take.

    It leaves out the first step, which makes the optimizer's state, and any step that compiled or was profiled.
    """

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self.steps: list[dict[str, Any]] = []  # the metrics of those that count
        self.graphs: int | None = None  # after the step before
        self.has_reported = False

    def on_step(self, metrics: dict[str, Any]) -> None:
        if self.has_reported:
            return
        graphs = metrics.get("compiled_graphs", 0)
        if graphs == self.graphs and not self.state.is_profiling:
            self.steps.append(metrics)
        self.graphs = graphs
        if len(self.steps) == _MEASURED_STEPS:
            self._report()

    def on_end(self) -> None:
        if self.steps and not self.has_reported:
            self._report()

    def _report(self) -> None:
        self.has_reported = True
        engine = self.state.engine
        planned = self.state.planned
        on_gpu = engine.device.type == "cuda"
        # The planner's packs share no prefix, so its speed is one of computed tokens.
        tokens = "computed_tokens" if engine.sharing else "tokens"
        speed = statistics.median(step[tokens] / step["step_s"] for step in self.steps) / engine.layout.ranks
        speed_text = f"{speed:,.0f} {tokens.replace('_', ' ')}/s a {'GPU' if on_gpu else 'worker'}"
        memory_text = f"a peak of {self.steps[-1]['peak_memory_bytes'] / 1e9:.3g} GB"
        if planned:
            speed_text += f" (planned: {1 / planned.seconds_per_token:,.0f})"
            memory_text += f" (planned: {planned.tensor_memory / 1e9:.3g})"

        count = len(self.steps)
        sentences = [f"Measured over {count} {'step' if count == 1 else 'steps'}: {speed_text}, and {memory_text}."]
        if planned:
            sentences.append("The plan is modelled, for full packs of the longest documents.")
        waiting = sum(step["data_wait_s"] for step in self.steps) / sum(step["step_s"] for step in self.steps)
        if waiting > _NOTABLE_DATA_WAIT:
            sentences.append(f"They waited for data {waiting:.0%} of the time.")
        self.state.context.log(" ".join(sentences))


class Profile(WorkerCallback):
    """Writes the first rank's trace of a few steps, for train.profile. A failure costs only the trace."""

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        asked = state.job.config.train.profile
        count = _PROFILED_STEPS if asked is True else int(asked)
        next_step = state.cursor.step + 1
        latest_start = max(state.job.schedule.steps - count + 1, next_step)  # in a run that has few steps left
        self.first_step = min(next_step + _STEPS_BEFORE_A_PROFILE, latest_start)
        self.last_step = self.first_step + count - 1
        self.is_wanted = count > 0 and state.engine.layout.rank == 0
        self.profiler: torch.profiler.profile | None = None
        self.recording = ExitStack()
        self._start_if_due()

    def on_step(self, metrics: dict[str, Any]) -> None:
        if self.profiler and self.state.cursor.step == self.last_step:
            self._finish()
        self._start_if_due()

    def on_end(self) -> None:
        if self.profiler:
            self._finish()
        if self.is_wanted and self.state.cursor.step < self.first_step:
            self.state.context.log(f"Warning: the run ended before step {self.first_step:,}, so it has no profile.")

    def _start_if_due(self) -> None:
        if not (self.is_wanted and self.state.cursor.step + 1 == self.first_step):
            return
        activities = [ProfilerActivity.CPU]
        if self.state.engine.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        try:
            self.profiler = self.recording.enter_context(torch.profiler.profile(activities=activities))
        except RuntimeError as error:  # such as when another profiler is running
            self.state.context.log(f"Warning: the profiler did not start: {brief(error)}.")
            return
        self.recording.enter_context(naming_phases())
        self.state.is_profiling = True

    def _finish(self) -> None:
        profiler = self.profiler
        assert profiler
        self.profiler = None
        self.state.is_profiling = False
        last_step = self.state.cursor.step
        file = self.state.job.folder / PROFILE / f"steps-{self.first_step}-{last_step}.pt.trace.json"
        try:
            self.recording.close()
            if last_step < self.first_step:
                return
            with tempfile.TemporaryDirectory() as scratch:  # torch writes only to a local path
                trace = Path(scratch, file.name)
                profiler.export_chrome_trace(str(trace))
                file.write(trace.read_bytes())
        except (OSError, RuntimeError) as error:
            self.state.context.log(f"Warning: the profile could not be written to {file}: {brief(error)}.")
        else:
            self.state.context.log(f"Profile: {file}. Open it at https://ui.perfetto.dev.")
