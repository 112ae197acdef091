"""Writes and reads tiny models with transformers 4.57, which saved most of the hub. Run it through `hub_bases.py`.

A request comes as JSON on stdin. Nothing of this project can be imported here.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import torch

# transformers would import these, which are installed for its newer version.
sys.modules.update(dict.fromkeys(["kernels", "torchao", "peft", "accelerate", "sklearn", "bitsandbytes"]))
import transformers  # noqa: E402


def shrink(config_class, settings, by_field):
    """Make a tiny config. A field gets the value of the first pattern in `by_field` that it matches."""
    default = config_class()
    fields = {}
    for name in inspect.signature(config_class.__init__).parameters:
        if name in config_class.sub_configs:
            part = shrink(type(getattr(default, name)), settings.get(name, {}), by_field)
            fields[name] = part.to_dict()
        elif name not in settings and (patterns := [pattern for pattern in by_field if re.fullmatch(pattern, name)]):
            fields[name] = by_field[patterns[0]]
    return config_class(**settings | fields)


@torch.no_grad()
def write(folder, families, by_field, tokenizer_file):
    tokenizer = transformers.GPT2TokenizerFast(
        tokenizer_file=tokenizer_file, eos_token="</s>", bos_token="<s>", unk_token="</s>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    for name, (class_name, settings, options) in families.items():
        torch.manual_seed(0)
        model_class = getattr(transformers, class_name)
        model = model_class(shrink(model_class.config_class, settings, by_field))
        if model.can_generate():
            model.generation_config.eos_token_id = tokenizer.eos_token_id
        for weight in model.parameters():
            weight.normal_(std=0.2)  # so that no two tensors are alike
        model.save_pretrained(Path(folder, name), **options)
        if class_name == "GPT2Model":
            model.config.architectures = ["GPT2LMHeadModel"]
            model.config.save_pretrained(Path(folder, name))
        tokenizer.save_pretrained(Path(folder, name), save_jinja_files=False)


@torch.no_grad()
def read(folders, chat):
    """Write to each folder what this version makes of it: the chat's ids, and their logits."""
    for folder in folders:
        ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_tensors="pt")
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values()), (folder, problems)
        torch.save({"ids": ids, "logits": model(ids).logits}, Path(folder, "read.pt"))


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    {"write": write, "read": read}[sys.argv[1]](**json.load(sys.stdin))
