"""Making the job of `score` on the driver: every row once and in order, whatever the config says for training."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from packing.config.data import DataConfig, SourceConfig
from packing.config.schema import Config
from packing.core.console import warn
from packing.core.errors import PackingError
from packing.formats import ANY_FORMAT
from packing.formats.modifiers import number_of
from packing.formats.rows.preference import PREFERENCE
from packing.formats.rows.reward_pairs import REWARD_PAIRS
from packing.formats.rows.rollouts import ROLLOUTS
from packing.formats.rows.top_k import TopKRows
from packing.formats.rows.unpaired import UNPAIRED
from packing.model.weights.load import is_4bit, stored_quantization
from packing.model.weights.saved_adapter import digest_adapter, is_reward_adapter
from packing.objectives import make_objective
from packing.storage.location import Location
from packing.stream.batching.cost import Cost
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.read.source import Source
from packing.stream.settings import Conventions
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import Pretrained, as_reward_model, load_pretrained
from packing.training.job.auto_values import with_step_size
from packing.training.job.job import Job, JobModel
from packing.training.job.lora import choose_adapter
from packing.training.job.schedule import Schedule

# A block's scores are held in memory until it is complete. This bounds its top k at about 128 MB.
_BLOCK_BYTES_TIMES_K = 64 << 20
_BLOCK_BYTES_FOR_KTO = 1 << 19  # each row's mismatched answer is padded to the block's longest
# Tokens times k. An entry takes 8 bytes, on the GPU and then on the first rank's host.
_TOP_ENTRIES_PER_RANK = 1 << 24  # in a step, unless one pack has more
_MOST_TOP_ENTRIES_PER_PACK = 1 << 28
_LOOKED_AT_ROWS = 1000
_LEAST_PACKS_PER_RANK = 8  # in a step, after which the ranks wait for each other


@dataclass(frozen=True, kw_only=True)
class ScoringJob(Job):
    """Its `folder` is a scratch folder, and its `lease` is on `out`."""

    out: Location | None  # None: only the sums are wanted
    top_k: int | None

    @property
    def progress_folder(self) -> Location:
        return self.out or self.folder

    @property
    def gives_rewards(self) -> bool:
        return self.model.source.score_head

    @property
    def may_be_reference(self) -> bool:
        """Whether an objective may take its reference from the output: the config's own, or one for such rows."""
        if self.gives_rewards:
            return False
        train = self.config.train
        formats = (file_format.kind for source in self.spec.sources for file_format in source.formats)
        if any(row_format.only_for_objective for row_format in formats):
            return True
        return make_objective(train.objective, train.objective_options).needs_reference

    def for_workers(self, workers: int) -> "ScoringJob":
        """Give each worker the same number of packs in a step. The scores do not depend on that."""
        train = self.config.train
        data_ranks = max(workers // train.sequence_parallel, 1)
        packs_per_rank = max(math.ceil(train.most_packs / data_ranks), _LEAST_PACKS_PER_RANK)
        if self.top_k:
            affordable_packs = _TOP_ENTRIES_PER_RANK // (self.top_k * self.spec.packing.seq_len)
            packs_per_rank = max(min(packs_per_rank, affordable_packs), 1)
        train = train.model_copy(update={"packs_per_step": data_ranks * packs_per_rank})
        return replace(self, config=self.config.model_copy(update={"train": train}))

    def describe_scorer(self) -> dict[str, Any]:
        """Return all that decides the output beside the stream, as JSON values, by a name for messages."""
        model = self.config.model
        source = self.model.source
        adapter = None
        if model.lora and model.lora.init_from:
            adapter = [digest_adapter(model.lora.init_from), (self.model.adapter or {})["alpha"]]
        return {
            "the model (model.name)": self.model.digest or [source.name, source.revision],
            "the adapter": adapter,
            "model.overrides": self.saved_config["model"]["overrides"],
            "model.from_scratch": model.from_scratch,
            "model.init_untrained_tokens": model.init_untrained_tokens,
            "model.quantize": model.quantize,
            "model.dtype": model.dtype,
            "--top-k": self.top_k,
            "whether train.objective needs a reference": self.may_be_reference,
        }


def for_scoring(config: Config, top_k: int | None) -> Config:
    """Return the config without what only training has a use for: weights, epochs, shuffling and limits."""

    def every_row_once(source: SourceConfig) -> SourceConfig:
        # With no teacher, `objective: distill` asks for rows with a top k, which is what scoring may yet have to make.
        row_format = ANY_FORMAT if source.format in ("auto", TopKRows.name, ROLLOUTS) else source.format
        return source.model_copy(update={"weight": None, "max_epochs": None, "format": row_format})

    data = config.data
    data = data.model_copy(
        update={
            "sources": [every_row_once(source) for source in data.sources],
            "eval": [every_row_once(source) for source in data.eval],
            "shuffle": False,
            "packing": "best_fit" if data.packing == "wrap" else data.packer,  # `wrap` cuts a row where a pack ends
            "whole_groups": False,
            "block_bytes": min(data.block_bytes, max(_BLOCK_BYTES_TIMES_K // (top_k or 1), 1)),
        }
    )
    no_limits = {"max_steps": None, "max_tokens": None, "epochs": 1, "unpacked_steps": 0}
    train = config.train.model_copy(update=no_limits | {"packs_per_step": config.train.most_packs})
    return config.model_copy(update={"data": data, "train": train})


def load_scorer(config: Config, top_k: int | None) -> tuple[Config, Pretrained]:
    """Load the model's config and tokenizer, with the head that the model has, whatever train.objective would give it.

    `config` has its model resolved. It is returned without a `model.lora` that would change nothing.
    """
    as_language_model = config.train.model_copy(update={"objective": "sft"})
    pretrained = load_pretrained(config.model_copy(update={"train": as_language_model}))
    lora = config.model.lora
    adapter = lora.init_from if lora else None
    if pretrained.source.is_classifier() or (adapter and is_reward_adapter(adapter)):
        pretrained = as_reward_model(pretrained, trains=False)
    if adapter:
        pretrained = pretrained.with_rows_for_all_tokens()
    elif lora and not config.model.quantize and not is_4bit(stored_quantization(pretrained.config)):
        config = config.model_copy(update={"model": config.model.model_copy(update={"lora": None})})

    if config.model.from_scratch:
        warn("model.from_scratch is set, so the scores are those of random weights.")
    if top_k and pretrained.source.score_head:
        raise PackingError(f"--top-k needs a model that predicts tokens, and {config.model.name} gives rewards.")
    if top_k and top_k > pretrained.vocab_size:
        raise PackingError(f"--top-k {top_k} is more than the model's vocabulary, of {pretrained.vocab_size:,} tokens.")
    return config, pretrained


def open_scored_sources(
    data: DataConfig, conventions: Conventions, *, writes_rows: bool, gives_rewards: bool
) -> tuple[Source, ...]:
    """Open all rows of data.sources if rows are written. Otherwise prefer what a run would evaluate on."""
    sources = _open(data, conventions, writes_rows)
    corrections = [(source.config, name) for source in sources if (name := _better_format(source, gives_rewards))]
    if not corrections:
        return sources

    def corrected(entry: SourceConfig) -> SourceConfig:
        row_format = next((name for config, name in corrections if config == entry), entry.format)
        return entry.model_copy(update={"format": row_format})

    entries = {"sources": list(map(corrected, data.sources)), "eval": list(map(corrected, data.eval))}
    return _open(data.model_copy(update=entries), conventions, writes_rows)


def _open(data: DataConfig, conventions: Conventions, writes_rows: bool) -> tuple[Source, ...]:
    if writes_rows:
        return open_sources(data.model_copy(update={"holdout": 0.0}), count_rows=True, conventions=conventions)
    if not data.eval and not data.holdout:
        return open_sources(data, conventions=conventions)
    training = open_sources(data, conventions=conventions) if data.holdout else ()
    return evaluation_sources(data, training, conventions=conventions)


def _better_format(source: Source, gives_rewards: bool) -> str | None:
    """Name another format for a source, if the one that its columns' names suggest does not suit it."""
    file_format = source.formats[0]
    if source.config.format != ANY_FORMAT or file_format.kind.tokenized:
        return None
    if gives_rewards and file_format.kind.name == PREFERENCE:
        return REWARD_PAIRS  # whose sides need no common prompt
    if label := file_format.columns.get("label"):
        file, group, _ = source.groups[0].tolist()
        records = source.rows(file, next(source.read(file, group)).batch[:_LOOKED_AT_ROWS]).records
        if not _are_verdicts([record.get(label) for record in records if isinstance(record, dict)]):
            return "auto"
    return None


def _are_verdicts(labels: list[Any]) -> bool:
    """Tell whether these cells call answers good or bad. If not, plain fine-tuning takes the rows and ignores them."""
    values = {number_of(label) for label in labels if label not in (None, "")}
    has_gaps = any(label in (None, "") for label in labels)
    return values <= {0, 1} and (0 in values or not has_gaps)


def make_scoring_job(
    config: Config,
    pretrained: Pretrained,
    sources: tuple[Source, ...],
    conventions: Conventions,
    *,
    folder: Location,
    out: Location | None,
    top_k: int | None,
) -> ScoringJob:
    """`config` comes from `for_scoring` and `load_scorer`. `folder` is a scratch folder that all nodes see."""
    data = config.data.model_copy(update={"eval": []} | ({"holdout": 0.0} if out else {}))
    mismatched_sources = _sources_for_kto(sources) if out and not pretrained.source.score_head else ()
    if mismatched_sources:
        data = data.model_copy(update={"block_bytes": min(data.block_bytes, _BLOCK_BYTES_FOR_KTO)})
    spec = make_spec(data, sources, pretrained, conventions)
    reading = replace(spec.reading, for_scoring=True, mismatched_sources=mismatched_sources)
    spec = replace(spec, reading=reading, mixture=replace(spec.mixture, settings=reading))
    config = with_step_size(config, spec)
    config.check_against_seq_len()
    if top_k and top_k * spec.packing.seq_len > _MOST_TOP_ENTRIES_PER_PACK:
        raise PackingError(
            f"--top-k {top_k} with data.seq_len={spec.packing.seq_len} gives too many scores for one pack's memory. "
            f"At this length it can be up to {_MOST_TOP_ENTRIES_PER_PACK // spec.packing.seq_len}."
        )

    adapter = choose_adapter(config)
    return ScoringJob(
        config=config,
        saved_config=config.saved(),
        model=JobModel.of(pretrained, own_template=False, adapter=asdict(adapter) if adapter else None),
        spec=spec,
        evaluation_set=None,
        cost=Cost.from_model_config(pretrained.config, False),
        schedule=Schedule(config.train, steps=0, warmup=0),
        folder=folder,
        start=spec.start(),
        parent=None,
        out=out,
        top_k=top_k,
    )


def _sources_for_kto(sources: tuple[Source, ...]) -> tuple[int, ...]:
    return tuple(
        number
        for number, source in enumerate(sources)
        if any(file_format.kind.name == UNPAIRED for file_format in source.formats)
    )
