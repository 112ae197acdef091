"""From the config and the job to what the engine takes: its settings, the objective, and the initial weights."""

from collections.abc import Sequence
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.config.model import ModelConfig
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.image_spans import ImageSetup
from packing.core.pack_limits import PackLimits
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.initial_weights import InitialWeights, SpecialTokens
from packing.engine.settings import SPLITS, EngineSettings
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.load import is_4bit, stored_quantization
from packing.model.weights.towers import VISION_PARTS
from packing.objectives import make_objective
from packing.objectives.base import Objective
from packing.tokenization.downloads import ADAPTER_FILES, download_files
from packing.training.job.job import EngineJob


def engine_settings(
    config: Config, shared: float = 0, images: ImageSetup | None = None, limits: PackLimits | None = None
) -> EngineSettings:
    """`shared`, `images` and `limits` are what the sample has shown of the data: see `EngineSettings`."""
    train = config.train
    may_split = [key for key in SPLITS if key not in train.model_fields_set]
    if train.optimizer != "adamw" and "expert_parallel" in may_split:
        may_split.remove("expert_parallel")  # the other optimizers need each weight whole
    return EngineSettings(
        seq_len=config.data.seq_len,
        packs_per_step=train.most_packs,
        seed=config.data.seed,
        attention=config.model.attention,
        share_prefixes=train.share_prefixes,
        token_accuracy=train.token_accuracy,
        optimizer=train.optimizer,
        lr=train.lr,
        betas=train.betas,
        eps=train.eps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
        sequence_parallel=train.sequence_parallel,
        expert_parallel=train.expert_parallel,
        float8=train.float8,
        shard_group=train.shard_group,
        sharding=train.sharding,
        activation_checkpointing=train.activation_checkpointing,
        offload=train.offload is True,
        forward_tokens=train.forward_tokens,
        compile=train.compile,
        shared=shared,
        images=images,
        limits=limits or PackLimits(),
        may_split=tuple(may_split),
        may_offload=train.offload == "auto" and train.activation_checkpointing in ("auto", True),
    )


def objective_of(train: TrainConfig) -> Objective:
    """A user's own objective must have been loaded, by `Config.with_code_loaded`."""
    return make_objective(train.objective, train.objective_options)


def make_blueprint(
    model: ModelConfig,
    source: Any,
    vocab_size: int,
    trained_tokens: Sequence[int],
    adapter: Adapter | None,
    has_images: bool,
) -> Blueprint:
    """`source` is the `ModelSource` that `model` names."""
    quantized = bool(adapter and (model.quantize or is_4bit(stored_quantization(source.load_config()))))
    return Blueprint(
        source=source,
        vocab_size=vocab_size,
        adapter=adapter,
        trained_tokens=tuple(trained_tokens),
        trust_remote_code=source.trust_remote_code,
        named_class=source.named_class,
        frozen=model.freeze,
        quantized=quantized,
        has_images=has_images,
        fully_trained_vision=tuple(part for part in VISION_PARTS if getattr(model, part) == "full"),
    )


def initial_weights(job: EngineJob, origin: Checkpoint | None = None) -> InitialWeights:
    """`origin` is the checkpoint that the run goes on from: its own, or its parent's."""
    model = job.config.model
    traits = job.traits
    adapter = Adapter(**job.model.adapter) if job.model.adapter else None
    blueprint = make_blueprint(
        model, job.model.source, job.model.vocab_size, job.model.new_tokens, adapter, has_images=bool(traits.images)
    )
    tokens = SpecialTokens(
        added=traits.added_tokens,
        used=traits.used_tokens,
        new=job.model.new_tokens,
        stop=traits.stop_tokens,
    )
    adapter_folder = model.lora.init_from if model.lora and not origin else None
    if adapter_folder:
        download_files(adapter_folder, revision=None, names=ADAPTER_FILES)
    return InitialWeights(
        blueprint=blueprint,
        tokens=tokens,
        seed=job.config.data.seed,
        from_scratch=model.from_scratch,
        init_untrained_tokens=model.init_untrained_tokens,
        adapter_folder=adapter_folder,
        known_fresh_tokens=origin.record.model.fresh_tokens if origin else None,
    )
