"""The `type` of an axolotl dataset: how its rows become prompts and answers."""

import string

from packing.porting.keys import Keys
from packing.porting.prompts import ALPACA_PREAMBLE, ALPACA_PREAMBLE_WITH_INPUT, carry_message_keys, carry_role
from packing.porting.sources import Source

# By the style after `alpaca:`. The templates of the system prompt, of a question with an input, and of one without.
_ALPACA_STYLES = {
    "instruct": (
        "{system}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": ("SYSTEM: {system}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": (
        "<|im_start|>system\n{system}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": (
        "<|system|>\n{system}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
_ALPACA_ANSWERS = {"alpaca": "output", "gpteacher": "response"}  # the answer's column, by type
_PAIR_FAMILIES = ("chatml", "llama3", "chat_template", "bradley_terry", "orpo")
# The prompt's column, by the end of a type such as `chatml.intel`.
_PAIR_PROMPTS = {"intel": "question", "icr": "input"}
_KTO_PROMPTS = {"argilla": "instruction", "intel": "question"}
_OLD_SHAREGPT = (
    "The chats are written in data.chat_template, or in the model's own. The axolotl that had this type wrote them in "
    "its `conversation`, by default Vicuna's, and could add a system prompt."
)
_UNKNOWN_TYPE = (
    "The row format is detected from the columns, so the prompts may be worded otherwise. A source's `transform` can "
    "write them as the original did."
)


def carry_type(dataset: Keys, source: Source, is_pretraining: bool) -> None:
    """Give `source` the keys that say how its rows are read."""
    objective = dataset.port.objective
    if isinstance(dataset.get("type"), dict):
        carry_formats = _carry_instruction_formats if objective == "sft" else _carry_preference_formats
        carry_formats(dataset.section("type"), source)
    elif objective == "grpo":
        dataset.not_carried("type", "Your own loop makes the prompts from the rows.")
    elif objective != "sft":
        _carry_preference_type(dataset, source)
    else:
        _carry_supervised_type(dataset, source, dataset.text("type", "pretrain" if is_pretraining else ""))


def _carry_supervised_type(dataset: Keys, source: Source, kind: str) -> None:
    base, _, style = kind.partition(":")
    if base in _ALPACA_ANSWERS and (style or "instruct") in _ALPACA_STYLES:
        system, with_input, without_input = _ALPACA_STYLES[style or "instruct"]
        prompts = [
            system.format(system=ALPACA_PREAMBLE_WITH_INPUT) + with_input,
            system.format(system=ALPACA_PREAMBLE) + without_input,
        ]
        _join_without_template(source, {"prompt": prompts, "completion": _field(_ALPACA_ANSWERS[base])})
        dataset.carried("type", "The source's `transform` writes the same prompt, with its preamble.")
    elif kind in ("completion", "pretrain"):
        source.settings["format"] = "text"
        column_key = dataset.first_of("field", "text_column")
        source.map_column("text", dataset.text(column_key, "text"))
        source.ignore_columns("weight")
        dataset.carried(column_key, "The source's `columns`.")
        dataset.carried("type", "format: text")
    elif kind == "chat_template":
        _carry_chats(dataset, source, default_column="messages")
    elif base.startswith("sharegpt"):
        _carry_chats(dataset, source, default_column="conversations")
        dataset.differs("type", _OLD_SHAREGPT)
    elif kind == "input_output":
        source.settings["format"] = "segments"
        dataset.carried("type", "format: segments")
    else:  # with no type, the rows hold token ids, which are detected
        dataset.not_carried("type", _UNKNOWN_TYPE)


def _carry_chats(dataset: Keys, source: Source, default_column: str) -> None:
    column = dataset.text("field_messages", default_column)
    if column == "conversations":
        source.settings["format"] = "sharegpt"
    else:
        source.settings["format"] = "messages"
        source.map_column("messages", column)
    source.map_column("tools", dataset.text("field_tools", "tools"))
    source.map_column("system", dataset.text("field_system", "system"))
    source.ignore_columns("weight")
    dataset.carried("type", f"format: {source.settings['format']}")
    for key in ("field_messages", "field_tools", "field_system"):
        dataset.carried(key, "The source's `format` and `columns`.")
    _carry_message_layout(dataset)

    answer_roles = {"assistant", "gpt", "model", *dataset.section("roles").names("assistant")}
    trained_roles = dataset.names("roles_to_train")
    if set(trained_roles) <= answer_roles:
        dataset.carried("roles_to_train", "The assistant's turns are the targets by default.")
    else:
        dataset.not_carried(
            "roles_to_train", "Only the assistant's turns have a loss. data.targets: all trains on all."
        )
    if dataset.values.get("roles_to_train") == []:  # axolotl then trains only on the messages that ask for it
        dataset.differs("roles_to_train", "Each of the assistant's turns has a loss, unless it has `train: false`.")
    if dataset.text("message_field_training") in ("train", "training"):
        dataset.carried("message_field_training", "A message's `train` and `training` are read.")
    else:
        dataset.not_carried("message_field_training", "A message's flag is `train`. Rename this one in a `transform`.")


def _carry_message_layout(dataset: Keys) -> None:
    carry_message_keys(dataset, role_key="message_field_role", content_key="message_field_content")
    carry_message_keys(dataset.section("message_property_mappings"), role_key="role", content_key="content")
    roles = dataset.section("roles")
    for role in roles.values:
        carry_role(roles, key=role, role=role)


def _carry_preference_type(dataset: Keys, source: Source) -> None:
    family, _, variant = dataset.text("type").partition(".")
    if family == "passthrough":
        source.settings["as_chat"] = False
        dataset.carried("type", "as_chat: false")
        return
    if family not in _PAIR_FAMILIES:
        dataset.not_carried("type", _UNKNOWN_TYPE)
        return

    source.settings["as_chat"] = True
    dataset.carried("type", "as_chat: true. The columns are detected.")
    if dataset.port.objective == "kto":
        source.map_column("prompt", _KTO_PROMPTS.get(variant, "prompt"))
        if variant == "argilla_chat":
            dataset.not_carried("type", "KTO needs a `prompt` column. Make one from the chat in a `transform`.")
    elif variant in _PAIR_PROMPTS:
        source.map_column("prompt", _PAIR_PROMPTS[variant])
    elif variant == "argilla" and family in ("chatml", "llama3"):
        source.map_column("chosen", "chosen_response")
        source.map_column("rejected", "rejected_response")
    for side in ("chosen", "rejected"):
        source.map_column(side, dataset.text(f"field_{side}", side))
    if dataset.text("field_messages", "messages") != "messages":
        source.map_column("prompt", dataset.text("field_messages"))
    for key in ("field_messages", "field_chosen", "field_rejected"):
        dataset.carried(key, "The source's `columns`.")
    _carry_message_layout(dataset)


def _carry_instruction_formats(formats: Keys, source: Source) -> None:
    """Carry a `type` that spells out its prompt: a system prompt, and a question with or without an input."""
    fields = _read_fields(formats, ("system", "instruction", "input", "output"))
    with_input = _rewrite(formats, "format", "{instruction} {input} ", fields)
    without_input = _rewrite(formats, "no_input_format", "{instruction} ", fields)
    if with_input != without_input and fields["input"] not in with_input:
        with_input += fields["input"].replace("}", ":.0}")  # none of the input's text, but the row must have one

    default_system = _literal(formats.text("system_prompt"))
    systems = [_rewrite(formats, "system_format", "{system}", fields), ""]
    if default_system:
        systems[1] = _rewrite(formats, "system_format", "{system}", fields | {"system": default_system})
    formats.carried("system_prompt", "The source's `transform`.")
    prompts = [system + question for system in systems for question in (with_input, without_input)]
    _join_without_template(source, {"prompt": list(dict.fromkeys(prompts)), "completion": fields["output"]})


def _carry_preference_formats(formats: Keys, source: Source) -> None:
    """Carry a `type` that spells out the prompt and the answers of a pair, or of a row for KTO."""
    is_kto = formats.port.objective == "kto"
    answers = ("completion",) if is_kto else ("chosen", "rejected")
    fields = _read_fields(formats, ("system", "prompt", *answers, *(["label"] if is_kto else [])))
    prompts = [
        _rewrite(formats, "prompt_format", "{prompt}", fields),
        _rewrite(formats, "prompt_format", "{prompt}", fields | {"system": ""}),
    ]
    templates: dict[str, str | list[str]] = {"prompt": list(dict.fromkeys(prompts))}
    for answer in answers:
        templates[answer] = _rewrite(formats, f"{answer}_format", _field(answer), fields)
    if is_kto:
        templates["label"] = fields["label"]
    _join_without_template(source, templates)


def _join_without_template(source: Source, templates: dict[str, str | list[str]]) -> None:
    source.settings["transform"] = templates
    source.settings["as_chat"] = False


def _read_fields(formats: Keys, names: tuple[str, ...]) -> dict[str, str]:
    """Give, for each of axolotl's names such as `instruction`, the field of the column that it stands for."""
    fields = {}
    for name in names:
        fields[name] = _field(formats.text(f"field_{name}", name))
        formats.carried(f"field_{name}", "The source's `transform`.")
    return fields


def _rewrite(formats: Keys, key: str, default: str, fields: dict[str, str]) -> str:
    """Turn one of axolotl's format strings into a template over the row's own columns."""
    try:
        pieces = list(string.Formatter().parse(formats.text(key, default)))
    except ValueError as error:
        raise formats.error(key, f"is no format string: {error}") from None
    formats.carried(key, "The source's `transform`.")
    template = ""
    for literal, name, _, _ in pieces:
        template += _literal(literal)
        if name is not None:
            template += fields.get(name, _field(name))
    return template


def _field(column: str) -> str:
    return "{" + column + "}"


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
