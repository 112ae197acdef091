"""axolotl's chat templates. It has one for each dataset, and here one serves them all."""

from packing.porting.keys import Keys

_TRIMS = "axolotl's also trims the white space around each message."
# From axolotl's name to ours, and how the two differ.
_NAMED_TEMPLATES = {
    "chatml": ("chatml", ""),
    "llama3": ("llama3", _TRIMS),
    "gemma": ("gemma", _TRIMS),
    "phi_3": ("phi3", "axolotl's also begins with a BOS token."),
    "alpaca": ("alpaca", "The blank lines between turns may differ."),
}


def carry_chat_template(keys: Keys, datasets: list[Keys]) -> None:
    """Carry the first dataset's own template, or else the config's."""
    if "chat_template_kwargs" in keys:
        keys.carry("chat_template_kwargs", "data.chat_template_kwargs", keys.section("chat_template_kwargs").values)
    keys.carried("eot_tokens", "The token that ends an answer is found from the template, and is a target.")

    owners = [owner for owner in (*datasets, keys) if any(_template_of(owner))]
    if not owners:
        return
    chosen = _template_of(owners[0])
    for owner in owners:
        if _template_of(owner) == chosen:
            _carry_template(owner)
            continue
        key = owner.first_of("chat_template_jinja", "chat_template", "conversation", "type")
        owner.not_carried(key, f"One template serves all sources, and it is that of {owners[0].prefix[:-1]}.")


def _template_of(owner: Keys) -> tuple[str, str]:
    """Return the name and the jinja that a dataset or the config asks for. A type such as `chatml.intel` has a name."""
    if "chat_template_jinja" in owner and owner.text("chat_template", "jinja") == "jinja":
        return "jinja", owner.text("chat_template_jinja")
    family, has_dot, _ = str(owner.get("type", "")).partition(".")
    if has_dot and family in _NAMED_TEMPLATES:
        return family, ""
    if owner.text("conversation") in _NAMED_TEMPLATES:  # of the old type `sharegpt`
        return owner.text("conversation"), ""
    return owner.text("chat_template"), ""


def _carry_template(owner: Keys) -> None:
    port = owner.port
    name, jinja = _template_of(owner)
    if jinja:
        is_path = "{" not in jinja
        path = str(port.find(jinja) or jinja) if is_path else port.save_template(jinja)
        owner.carry("chat_template_jinja", "data.chat_template", path)
        owner.carried("chat_template", "data.chat_template")
    elif name == "tokenizer_default":
        owner.carried("chat_template", "The model's own template is the default.")
    elif name.startswith("tokenizer_default_fallback_"):
        owner.differs("chat_template", "The model's own template is used. If it has none, set data.chat_template.")
    elif name in _NAMED_TEMPLATES and name != owner.text("chat_template"):
        ours, _ = _NAMED_TEMPLATES[name]
        owner.carry(owner.first_of("conversation", "type"), "data.chat_template", ours)
    elif name in _NAMED_TEMPLATES:
        ours, difference = _NAMED_TEMPLATES[name]
        owner.carry("chat_template", "data.chat_template", ours, difference)
    else:
        owner.not_carried(
            "chat_template",
            "The model's own template is used, of which axolotl's is as a rule a copy. For a base model, set "
            "data.chat_template to the hub id of its instruct model.",
        )
