"""LLaMA-Factory's `template`: the chat template, the default system prompt and the EOS that each name stands for."""

import json
from dataclasses import dataclass

from packing.porting.keys import Keys
from packing.porting.prompts import ALPACA_PREAMBLE

_HELPFUL = "You are a helpful assistant."
_IM_END = "<|im_end|>"
_NEWLINE = "The line break after an answer's end token is no target, and tools may be worded otherwise."


@dataclass(frozen=True)
class Template:
    """What one of LLaMA-Factory's names stands for. With neither `name` nor `turns`, the model's own template."""

    name: str = ""  # of ours
    turns: tuple[str, str, str] | None = None  # the text of a system, a user's and an assistant's turn
    system_prompt: str = ""
    eos_token: str = ""  # if it replaces the tokenizer's
    difference: str = ""


_GEMMA = Template(
    "gemma",
    eos_token="<end_of_turn>",
    difference="A system prompt is a turn of its own, and the line break after an answer's end token is no target.",
)
_TEMPLATES = {
    "chatml": Template("chatml", eos_token=_IM_END, difference=_NEWLINE),
    "qwen": Template(
        "chatml",
        system_prompt="You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
        eos_token=_IM_END,
        difference=_NEWLINE,
    ),
    "qwen3_nothink": Template("chatml", eos_token=_IM_END, difference=_NEWLINE),
    "qwen3": Template(eos_token=_IM_END),
    "qwen2_vl": Template(system_prompt=_HELPFUL, eos_token=_IM_END),
    "yi": Template("chatml", difference=_NEWLINE),
    "smollm": Template("chatml", difference=_NEWLINE),
    "smollm2": Template(
        "chatml",
        system_prompt="You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
        difference=_NEWLINE,
    ),
    "llama3": Template("llama3", eos_token="<|end_of_text|>"),  # that is what ends a plain text
    "gemma": _GEMMA,
    "gemma2": Template("gemma", difference=_GEMMA.difference),
    "phi": Template("phi3", eos_token="<|end|>", difference=_NEWLINE),
    "alpaca": Template(
        turns=("{content}", "### Instruction:\n{content}\n\n", "### Response:\n{content}{eos}\n\n"),
        system_prompt=f"{ALPACA_PREAMBLE}\n\n",
        difference="The line breaks after an answer's EOS are no targets.",
    ),
    "default": Template(
        turns=("System: {content}{eos}\n", "Human: {content}{eos}\n", "Assistant:{content}{eos}\n"),
        difference="The line break after an answer's EOS is no target.",
    ),
}
_OWN_TEMPLATE = (
    "The model's own template is used, which LLaMA-Factory's imitates. Its default system prompt and empty <think> "
    "tags may differ: compare a row of `packing inspect`. For a base model, set data.chat_template to the hub id of "
    "its instruct model."
)


def carry_template(keys: Keys, stage: str) -> None:
    name = keys.text("template")
    template = _TEMPLATES.get(name, Template())
    if stage == "pt":
        _carry_end_of_text(keys, name, template)
        return

    if template.turns:
        path = keys.port.save_template(_as_jinja(*template.turns))
        keys.carry("template", "data.chat_template", path, template.difference)
    elif template.name:
        keys.carry("template", "data.chat_template", template.name, template.difference)
    else:
        keys.not_carried("template", _OWN_TEMPLATE)

    # An empty `default_system` takes the template's away.
    system_prompt = "" if keys.values.get("default_system") == "" else template.system_prompt
    if system_prompt := keys.text("default_system", system_prompt):
        keys.carry("default_system", "data.system_prompt", system_prompt)
    elif keys.values.get("default_system") == "":
        keys.differs("default_system", "No system prompt is added, unless the model's own template has a default one.")

    if template.name or template.turns or name.endswith("_nothink"):
        keys.not_needed("enable_thinking", "It has no effect under this template.")
    elif keys.flag("enable_thinking", True):
        keys.carried("enable_thinking", "Reasoning is trained on by default.")
    else:
        keys.port.set("data.chat_template_kwargs", {"enable_thinking": False})
        keys.carry("enable_thinking", "data.reasoning", "drop")


def _carry_end_of_text(keys: Keys, name: str, template: Template) -> None:
    """In pre-training a template only chooses the token that ends each text."""
    for key in ("default_system", "enable_thinking"):
        keys.not_needed(key, "Plain texts have no template.")
    if template.eos_token:
        keys.port.add_tokens("add_tokens", [template.eos_token])
        keys.carry("template", "model.eos_token", template.eos_token)
    elif name in _TEMPLATES:
        keys.carried("template", "Each text ends with the tokenizer's own EOS.")
    else:
        keys.not_carried("template", "Each text ends with the tokenizer's own EOS. For another, set model.eos_token.")


def _as_jinja(system: str, user: str, assistant: str) -> str:
    """Write a chat template from the text of each role's turn."""

    def expression(turn: str) -> str:
        quoted = json.dumps(turn)
        return quoted.replace("{content}", '" + message.content + "').replace("{eos}", '" + eos_token + "')

    header = assistant.partition("{content}")[0]
    lines = [
        "{%- for message in messages -%}",
        '    {%- if message.role == "system" -%}',
        "        {{- " + expression(system) + " -}}",
        '    {%- elif message.role == "assistant" -%}',
        "        {{- " + expression(assistant) + " -}}",
        "    {%- else -%}",
        "        {{- " + expression(user) + " -}}",
        "    {%- endif -%}",
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        "    {{- " + expression(header) + " -}}",
        "{%- endif -%}",
    ]
    return "\n".join(lines) + "\n"
