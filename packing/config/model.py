"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from packing.config.values import BelowOne, Count, Mapped, Names, Positive, Section, Text, Tokens

ALL_LINEAR = "all-linear"  # peft's word for the default targets. In a parsed config, those are an empty tuple.

_WORDS_FOR_ALL_LINEAR = {ALL_LINEAR, "all_linear", "all"}


def _targets(names: tuple[str, ...]) -> tuple[str, ...]:
    if _WORDS_FOR_ALL_LINEAR.isdisjoint(names):
        return names
    if len(names) > 1:
        raise ValueError(f"should be {ALL_LINEAR} alone, or the names of modules")
    return ()


def _lora_section(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    if isinstance(value, str | int | float | list):
        raise ValueError("should be true, false, or hold keys such as {rank: 16}")
    return value


def _quantization(value: Any) -> Any:
    if isinstance(value, bool):
        return "nf4" if value else None
    return value


class LoraConfig(Section):
    rank: Count = 16
    """The adapter's rank, which peft calls `r`."""

    alpha: Positive | None = None
    """The adapter's output is scaled by alpha divided by the rank. `null` is twice the rank."""

    dropout: BelowOne = 0.0
    """The dropout rate on the adapter's input."""

    targets: Annotated[Names, AfterValidator(_targets)] = ()
    """The names of the modules that get an adapter, such as `[q_proj, v_proj]`. By default, or with `all-linear`,
    [every linear layer of the decoder](lora.md) gets one. Mamba's `out_proj` and `dt_proj` cannot take an
    adapter.
    """

    merge: bool = True
    """With `true`, the run writes the merged model to `model/` and the adapter to `adapter/`. With `false`, `model/` is
    the adapter.
    """

    rslora: bool = False
    """Use rank-stabilized LoRA, which scales by alpha divided by the square root of the rank."""

    dora: bool = False
    """Use DoRA, which also trains the magnitude of each row of a weight."""

    modules_to_save: Names = ()
    """Modules that train in full beside the adapter, such as `[lm_head]`. These are patterns, as in `model.freeze`."""

    init_from: Text | None = None
    """An adapter to go on training: its folder, its run's folder or its hub id. The keys that shape an adapter, such as
    the rank and the targets, then come from that adapter.
    """


class ModelConfig(Section):
    name: Text
    """The model to start from: a hub id, a model's folder, or
    [a run, a checkpoint or an adapter](training.md#start-from-an-earlier-run).
    """

    tokenizer: Text | None = None
    """A hub id or a folder to load the tokenizer from. By default it is the model's own."""

    from_scratch: bool = False
    """Start from random weights, to pre-train. The model's config gives the architecture. `data.seed` decides the
    weights, which are the same in every parallel layout.

    Under FSDP, no rank holds more than one layer or the embeddings while the weights are drawn. The exceptions are a
    model with vision towers, and one with a weight that only its constructor fills.
    """

    attention: Literal["auto", "flash4", "flash3", "flash", "torch_varlen", "flex", "sdpa"] = "auto"
    """The [attention back end](models.md#attention). `auto` takes the fastest that supports the model and the device.
    `flash4`, `flash3` and `flash` are the versions of flash-attn.
    """

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute precision. Weights that train and the optimizer's state stay in float32, so `bfloat16` is mixed
    precision. `auto` is bfloat16 on hardware that has instructions for it, unless the model's
    [gradient is unusable](models.md#when-bfloat16-is-unusable) in bfloat16.
    """

    add_tokens: Tokens = ()
    """Special tokens to add to the tokenizer, such as those of your own chat template. See
    [Set a chat template, or add tokens](formats.md#set-a-chat-template-or-add-tokens).
    """

    add_plain_tokens: Tokens = ()
    """Tokens to add that are not special, so that decoding keeps them, such as `<plan>`."""

    eos_token: Text | None = None
    """The token that ends a text, in place of the tokenizer's own EOS, such as `<|im_end|>`. It ends plain texts, and
    the turns of a chat template that writes `eos_token`. The export's tokenizer has it as its EOS, and generation stops
    on it. A token that the tokenizer lacks must also be in `model.add_tokens`.
    """

    init_untrained_tokens: bool = False
    """If the chat template uses tokens that the model was never trained on, start them from the mean embedding."""

    revision: Text | None = None
    """The model's branch, tag or commit on the hub. By default it is `main`. A resumed run keeps the commit that it
    began with.
    """

    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    module: Text | None = None
    """A Python module of yours that registers an architecture with transformers. Every worker imports it."""

    overrides: Annotated[dict[str, Any], Mapped] = {}
    """Changes to the model's `config.json`, such as `rope_parameters`. They are applied before `data.seq_len` is
    checked against the model's context length, and are saved with the model.
    """

    lora: Annotated[LoraConfig | None, BeforeValidator(_lora_section)] = None
    """Train a [LoRA](lora.md) adapter, and freeze the model's own weights. `true`, or setting any key
    of `model.lora`, turns LoRA on.
    """

    quantize: Annotated[Literal["nf4"] | None, BeforeValidator(_quantization)] = None
    """`nf4` or `true` holds the frozen weights in 4 bits, for [QLoRA](lora.md#qlora). It needs `model.lora`."""

    freeze: Names = ()
    """[Patterns](training.md#freeze-layers) for the names of weights that do not train, such as
    `[embed_tokens, "*norm"]`.
    """

    vision_tower: Literal["frozen", "full", "lora"] = "frozen"
    """How the vision tower [trains on images](images.md#train-or-freeze-the-vision-tower): not at all, in full, or with
    a LoRA adapter.
    """

    projector: Literal["frozen", "full", "lora"] = "frozen"
    """How the projector, which lies between the vision tower and the decoder, trains on images."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if in_both := set(self.add_tokens) & set(self.add_plain_tokens):
            raise ValueError(f"{min(in_both)} is in both add_tokens and add_plain_tokens")
        if self.lora and self.from_scratch:
            raise ValueError("lora cannot be combined with from_scratch: it would freeze random weights")
        for key in ("vision_tower", "projector"):
            if getattr(self, key) == "lora" and not self.lora:
                raise ValueError(f"{key}=lora needs model.lora")
        if self.quantize and not self.lora:
            raise ValueError("quantize needs model.lora, since quantized weights cannot train. Set model.lora=true")
        return self
