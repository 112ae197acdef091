"""The `model` section."""

from typing import Any, Literal, Self

from pydantic import model_validator

from packing.config.values import BelowOne, Count, Positive, Section, Text


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive | None = None
    dropout: BelowOne = 0.0
    targets: tuple[Text, ...] = ()
    merge: bool = True
    rslora: bool = False
    dora: bool = False
    modules_to_save: tuple[Text, ...] = ()
    init_from: Text | None = None


class ModelConfig(Section):
    name: Text
    tokenizer: Text | None = None
    from_scratch: bool = False
    attention: Literal["auto", "flash4", "flash3", "flash", "torch_varlen", "flex", "sdpa"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    add_tokens: tuple[Text, ...] = ()
    add_plain_tokens: tuple[Text, ...] = ()
    eos_token: Text | None = None
    """The token that ends a text, in place of the tokenizer's own EOS, such as `<|im_end|>`. It ends plain texts, and
    the turns of a chat template that writes `eos_token`. The export's tokenizer has it as its EOS, and generation stops
    on it. A token that the tokenizer lacks must also be in `model.add_tokens`."""
    init_untrained_tokens: bool = False
    revision: Text | None = None
    trust_remote_code: bool = False
    module: Text | None = None
    overrides: dict[str, Any] = {}
    lora: LoraConfig | None = None
    quantize: Literal["nf4"] | None = None
    freeze: tuple[Text, ...] = ()
    vision_tower: Literal["frozen", "full", "lora"] = "frozen"
    projector: Literal["frozen", "full", "lora"] = "frozen"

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
            raise ValueError("quantize needs model.lora, since quantized weights cannot train")
        return self
