"""`packing.Engine`: the packed, shared and sharded training step, for a loop of the user's own."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, NoReturn, Self

import numpy as np

from packing.checkpoint.record import Record
from packing.config.loading import ConfigLike, read_config
from packing.config.objective_options import option_keys
from packing.core import seeded
from packing.core.console import notice, warn
from packing.core.errors import PackingError, suggestion
from packing.core.tokens import Packs
from packing.engine.results import StepResult
from packing.exporting.model_folder import check_dtype
from packing.exporting.serving import serving_advice
from packing.formats.chat.encoder import RowEncoder
from packing.model.heads.score import Score
from packing.objectives import OBJECTIVES
from packing.objectives.base import Objective
from packing.runtime.own_loop.launch import launch_workers, runs_in_process
from packing.sources.in_memory import ROWS
from packing.storage.location import Location
from packing.stream.batching.steps import StepInfo
from packing.stream.cursor import Cursor
from packing.tokenization.encoder import Encoder
from packing.training.job.initial_model import with_own_loops_model
from packing.training.job.own_loop import Objectives, make_own_loop_job
from packing.training.own_loop import saves
from packing.training.own_loop.call import CallRows
from packing.training.own_loop.crew import Crew
from packing.training.own_loop.prompts import PromptReader, checked_sampling, group_id, list_prompts, make_rollout
from packing.training.own_loop.reader import SOURCE_KEYS, CallReader, Purpose

Folder = str | os.PathLike[str]


class Engine:
    """A model and its optimizer on one worker or several, for a training loop that you write.

    ```python
    with packing.Engine({"model": {"name": "Qwen/Qwen3-0.6B"}}) as engine:
        for rows in batches:
            engine.forward_backward(rows)
            engine.optim_step(lr=1e-5)
        engine.export("model")
    ```

    The config needs only `model.name`. `rows` is a list of dicts or a table, in any row format. Make one call at a
    time. Use the engine in a `with` block, or call `close`. See [the engine's page](engine.md).
    """

    def __init__(self, config: ConfigLike, *overrides: str) -> None:
        given = read_config(config, [*overrides, f"data.sources=[{ROWS}]"], option_keys(OBJECTIVES))
        self._objectives = Objectives(with_own_loops_model(given))
        planned = self._objectives.planned_config()
        in_process = runs_in_process(planned.train)
        self._job, pretrained, reading = make_own_loop_job(planned, for_ray=not in_process)
        self._reader = CallReader(self._job.config.data, pretrained, reading, self._job.longest_row)
        self._prompt_reader = PromptReader(
            RowEncoder(reading.chat, Encoder(reading.tokenizer), reading.templates),
            system_prompt=planned.data.system_prompt,
            longest_row=self._job.longest_row,
            position_limit=pretrained.position_limit,
        )
        self._unseeded_draws = 0  # the calls of `generate` without a seed, since the weights last changed
        self._tokenizer = pretrained.tokenizer
        self._cursor = Cursor()  # its counts are those of the steps that have been taken
        self._calls: list[StepInfo] = []  # whose gradients are waiting for `optim_step`
        self._last_result: StepResult | None = None  # of the last of those
        self._are_losses_finite = True
        self._last_objective = self._objectives.recipe(None, {}).make()
        self._has_advised = False

        self._crew = Crew(self._job, launch_workers(planned.train, planned.run, in_process))
        self._finalizer = weakref.finalize(self, self._crew.close)

    @property
    def step(self) -> int:
        """How many times `optim_step` has updated the weights. `load` restores it."""
        return self._cursor.step

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer, with the config's added tokens and chat template."""
        return self._tokenizer

    def generate(
        self,
        prompts: Any,
        n: int = 1,
        max_tokens: int = 256,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        as_chat: bool | Literal["auto"] = "auto",
    ) -> list[dict[str, Any]]:
        """Sample `n` answers to each prompt from the current weights, and return them as token rows, prompt by prompt.

        ```python
        rollouts = engine.generate([{"prompt": "What is 6 * 7?", "answer": "42"}], n=8)
        for rollout in rollouts:
            rollout["reward"] = float(rollout["text"] == rollout["prompt"]["answer"])
        ```

        A prompt is a string, a list of messages, a list of token ids, or a row. With `as_chat=False`, a string is
        continued as plain text. An answer ends at a stop token, or after `max_tokens`. A `temperature` of 0 is greedy.
        The same `seed` gives the same answers. Without one, each call draws anew, in a way that `data.seed` decides.

        Each rollout has `input_ids`, `labels`, `old_log_probs`, `text`, `finished`, `prompt` and `group`. See
        [Generate answers](engine.md#generate-answers).
        """
        self._require_language_model()
        is_seeded = seed is not None
        if seed is None:
            seed = seeded.number(self._job.config.data.seed, "generate", self.step, self._unseeded_draws)
        sampling = checked_sampling(n, max_tokens, temperature, seed)
        given = list_prompts(prompts)
        tokenized = self._prompt_reader.read(given, sampling.max_tokens, as_chat)
        if not tokenized:
            return []
        answers = self._crew.run("generate", tokenized, sampling)[0]
        if sampling.temperature and not is_seeded:
            self._unseeded_draws += 1
        rollouts = []
        for place, prompt in enumerate(tokenized):
            group = group_id(prompt, place=place, seed=sampling.seed, step=self.step)
            rollouts += [make_rollout(group, prompt, answer, self._tokenizer) for answer in answers[place]]
        # The sampler's own figures come from other kernels. In bfloat16, the first ratio would be clipped now and then.
        for number, (rollout, log_probs) in enumerate(zip(rollouts, self.log_probs(rollouts), strict=True)):
            prompt_length = len(rollout["input_ids"]) - len(log_probs)
            rollout["old_log_probs"] = [0.0] * prompt_length + log_probs.tolist()
            rollout["prompt"] = given[number // sampling.answers]
        return rollouts

    def log_probs(self, rows: Any, **options: Any) -> list[np.ndarray]:
        """Return an array for each row, with the log-probability of each of its targets under the current weights.

        There is no gradient and no dropout. A preference pair gives those of the chosen answer, and then those of the
        rejected one. `options` are a source's keys, as for `forward_backward`.
        """
        self._require_language_model()
        for name in options:
            if name not in SOURCE_KEYS:
                raise PackingError(f"log_probs takes no `{name}`.{suggestion(name, SOURCE_KEYS)}")
        call = self._reader.read(rows, Purpose(), options)
        if call.packs is None or not call.packs.segment_targets.any():
            return call.by_row([], [])
        parts, values = self._crew.run_on("log_probs", call.packs, self._describe(call.packs))
        micro_batches = [packs for part in parts for packs in part.micro_batches]
        return call.by_row(micro_batches, [array for of_rank in values for array in of_rank])

    def forward_backward(
        self, rows: Any, objective: str | Callable[..., Any] | None = None, **options: Any
    ) -> dict[str, Any]:
        """Add the gradient of the rows' loss to the weights' gradients. The loss is normalised over these rows.

        `objective` is a name, such as "sft", "dpo" or "grpo", or a function of `(log_probs, targets, step)`. By default
        it is `train.objective`. `options` are the objective's own keys, such as `beta=0.2`, or a source's: `format`,
        `columns`, `ignore_columns`, `as_chat`, `system_prompt`, `group_by` and `image_root`.

        Returns `loss`, the objective's metrics, and the counts `rows`, `tokens`, `target_tokens`, `computed_tokens`,
        `truncated_rows` and `left_out_rows`.
        """
        self._crew.require_workers()
        source_keys = {name: options.pop(name) for name in SOURCE_KEYS if name in options}
        recipe = self._objectives.recipe(objective, options)
        made = recipe.make()
        self._refuse_unfit(made)
        call = self._reader.read(rows, Purpose(made, is_users_own=not recipe.is_built_in), source_keys)
        self._last_objective = made
        if call.packs is None or not call.packs.segment_targets.any():
            return _metrics(call, None, None)

        step = self._describe(call.packs)
        recipe = replace(recipe, reference_in_rows=call.has_reference)
        with self._dropping_gradients_on_failure():
            _, results = self._crew.run_on(
                "forward_backward", call.packs, step, recipe, has_backward=True, may_repeat=not self._calls
            )
        result: StepResult = results[0]
        self._calls.append(step)
        self._last_result = result
        self._are_losses_finite &= result.finite
        return _metrics(call, step, result)

    def optim_step(self, lr: float | None = None) -> dict[str, Any]:
        """Clip the gradients that have been added up, update the weights, and clear the gradients.

        `lr` is `train.lr` by default, with no schedule. Returns `step`, `lr`, `grad_norm` (before clipping) and
        `skipped`. The step is skipped, and changes no weight, if there is no gradient or if it is not finite.
        """
        self._crew.require_workers()
        if lr is None:
            lr = self._job.learning_rate(self._last_objective)
        if isinstance(lr, bool) or not isinstance(lr, Real) or not 0 <= lr < math.inf:
            raise PackingError(f"`lr` should be a finite number from 0, not {lr!r}.")
        grad_norm = self._last_result.grad_norm if self._last_result else 0.0
        is_taken = bool(self._calls) and self._are_losses_finite
        if is_taken:
            with self._dropping_gradients_on_failure():
                self._crew.run("optim_step", float(lr))
            self._cursor = _after(self._cursor, self._calls)
            self._unseeded_draws = 0
            self._forget_gradients()
        elif self._calls:
            warn(f"Step {self.step + 1:,} is skipped, since its loss or its gradient is not finite.")
            self.zero_grad()
        return {"step": self.step, "lr": float(lr), "grad_norm": grad_norm, "skipped": not is_taken}

    def zero_grad(self) -> None:
        """Drop the gradients that have been added up since the last `optim_step`."""
        self._crew.run("zero_grad")
        self._forget_gradients()

    def save(self, folder: Folder) -> str:
        """Write the weights, the optimizer's state and any reference model to a folder or a URI, and return it.

        An earlier save there is replaced only once the new one is complete. Gradients are not saved.
        """
        location = Location.of(folder)
        with self._crew.working() as workers:
            saves.save(workers, self._record(), location)
        return str(location)

    def load(self, folder: Folder) -> None:
        """Go on from a save, or from a run's newest checkpoint, made with any number of workers.

        It drops any gradients. If a worker has died, it first starts new workers.
        """
        self._crew.require_open()
        checkpoint = saves.find_save(self._job, os.fspath(folder))
        self._crew.load(checkpoint)
        saved = checkpoint.cursor
        self._cursor = Cursor(
            step=saved.step,
            documents=saved.documents,
            target_tokens=saved.target_tokens,
            source_tokens={ROWS: saved.tokens},
        )
        self._unseeded_draws = 0
        self._forget_gradients()

    def export(self, folder: Folder, adapter: bool = False, *, dtype: str = "float32") -> str:
        """Write the current model as a `from_pretrained` folder, in place of any earlier export, and return the folder.

        Under LoRA the adapter is merged into its base. With `adapter`, it is written alone, as peft and vLLM load it.
        """
        check_dtype(dtype, "`dtype`")
        location = Location.of(folder)
        with self._crew.working() as workers:
            record = saves.export(workers, self._job, self._record(), location, dtype, adapter)
        if not self._has_advised and (advice := serving_advice(location, record)):
            notice(advice)
            self._has_advised = True
        return str(location)

    def close(self) -> None:
        """End the workers, and free their memory. Anything that has not been saved is lost."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        """An objective function that refers to the engine would take the whole of it to every worker."""
        raise TypeError("a packing.Engine cannot be pickled. Put what is needed of it in a variable first.")

    def _describe(self, packs: Packs) -> StepInfo:
        return StepInfo.of(packs, 1, epoch=1, digest="", cursor=Cursor(step=self.step + 1), call=len(self._calls))

    def _record(self) -> Record:
        return self._job.record(self._cursor, self._crew.started.model)

    def _require_language_model(self) -> None:
        self._crew.require_workers()
        if self._job.model.source.score_head:
            raise PackingError("A reward model predicts no tokens. Export it, and run `packing score` for its rewards.")

    def _refuse_unfit(self, objective: Objective) -> None:
        """Refuse an objective that needs another model than the workers have loaded."""
        is_reward_model = self._job.model.source.score_head
        if isinstance(objective.head, Score) and not is_reward_model:
            raise PackingError("This objective needs a score head. Make the engine with train.objective=reward.")
        if is_reward_model and not isinstance(objective.head, Score):
            raise PackingError("train.objective=reward has given this engine a score head, so it predicts no tokens.")
        loaded_teacher = self._job.config.train.objective_options.get("teacher")
        if objective.teacher_name and objective.teacher_name != loaded_teacher:
            raise PackingError("A teacher is loaded when the engine starts. Name it in the config, as train.teacher.")

    def _forget_gradients(self) -> None:
        self._calls = []
        self._last_result = None
        self._are_losses_finite = True

    @contextmanager
    def _dropping_gradients_on_failure(self) -> Iterator[None]:
        """A call that fails half way has added a part of its gradient, which cannot be taken out again."""
        try:
            yield
        except BaseException as error:
            if self._calls and not self._crew.is_lost:
                dropped = "The gradients since the last optim_step have been dropped."
                if isinstance(error, PackingError):
                    error.args = (f"{str(error).removesuffix('.')}. {dropped}",)
                else:
                    error.add_note(dropped)
            self._crew.drop_gradients()
            self._forget_gradients()
            raise


def _after(cursor: Cursor, calls: list[StepInfo]) -> Cursor:
    """Return the counts after a step of these calls."""
    return Cursor(
        step=cursor.step + 1,
        documents=cursor.documents + sum(call.documents for call in calls),
        target_tokens=cursor.target_tokens + sum(call.target_tokens for call in calls),
        source_tokens={ROWS: cursor.tokens + sum(call.tokens for call in calls)},
    )


def _metrics(call: CallRows, step: StepInfo | None, result: StepResult | None) -> dict[str, Any]:
    """Return what `forward_backward` does. A call with no target has neither a step nor a result."""
    metrics: dict[str, Any] = {
        "loss": (result.loss or 0.0) if result else 0.0,
        "rows": call.count,
        "tokens": step.tokens if step else 0,
        "target_tokens": step.target_tokens if step else 0,
        "computed_tokens": result.computed_tokens if result else 0,
        "truncated_rows": call.truncated_rows,
        "left_out_rows": call.left_out_rows,
    }
    if not (step and result):
        return metrics
    if result.router_loss is not None:
        metrics["aux_loss"] = result.router_loss
    if result.z_loss is not None:
        metrics["z_loss"] = result.z_loss
    if result.correct_tokens is not None:
        metrics["token_accuracy"] = result.correct_tokens / (sum(result.source_targets) or math.nan)
    return result.metrics | metrics
