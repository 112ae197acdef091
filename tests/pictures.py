"""Tiny vision-language models with real processors, rows with pictures, and what plain transformers makes of those."""

import io
import json
import random

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.image_utils import load_image

from benchmarks.families import shrunk
from packing.model.weights.load import new_model
from tests.support import sentences, write

_TURNS = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# As LLaVA's is: it takes only parts, writes a message's images first, and adds a space to each text.
_IMAGES_FIRST = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% for part in message.content | selectattr('type', 'equalto', 'image') %}IMAGE\n{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text + ' ' }}{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SPECIAL = ["<|turn|>", "<|end|>", "<image>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|video|>"]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE, _OPEN, _CLOSE = 322, 323, 324
_NORMAL = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "do_normalize": True}
_SQUARE = {"image_size": 16, "patch_size": 4}
_TILED = (
    {"scale_factor": 2, "vision_config": _SQUARE},
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    {"image_seq_len": 4},
    "<image>",
)
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_ROPE = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [2, 1, 1]}


def _qwen(text=None, **vision):
    config = {"text_config": {"rope_parameters": _ROPE, **(text or {})}, "vision_config": {"patch_size": 4, **vision}}
    config |= {"vision_start_token_id": _OPEN, "vision_end_token_id": _CLOSE, "video_token_id": 325}
    pixels = {"patch_size": 4, "size": {"shortest_edge": 128, "longest_edge": 1024}}
    return config, pixels, {}, "<|vision_start|><image><|vision_end|>"


_DEEP = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_GEMMA4 = {
    "text_config": _SLIDING | {"global_head_dim": 32, "use_bidirectional_attention": "vision", "pad_token_id": 0},
    "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 128},
    "boi_token_id": _OPEN,
    "eoi_token_id": _CLOSE,
}
VLMS = {  # the model type, the names of its processors, the settings of the three, and what its template writes
    "SmolVLM": ("smolvlm", "SmolVLM", "SmolVLM", *_TILED),
    "Idefics3": ("idefics3", "Idefics3", "Idefics3", *_TILED),
    "LLaVA": (
        "llava",
        "Llava",
        "CLIP",
        {"vision_config": _SQUARE | {"patch_size": 8}},
        {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "<image>",
    ),
    "Qwen2-VL": ("qwen2_vl", "Qwen2VL", "Qwen2VL", *_qwen()),
    "Qwen2.5-VL": ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2VL", *_qwen(window_size=16, fullatt_block_indexes=[1])),
    "Qwen3-VL": ("qwen3_vl", "Qwen3VL", "Qwen2VL", *_qwen({"head_dim": 8}, **_DEEP)),
    "Qwen3-VL-MoE": ("qwen3_vl_moe", "Qwen3VL", "Qwen2VL", *_qwen({"head_dim": 8}, **_DEEP)),
    "Qwen3.5": ("qwen3_5", "Qwen3VL", "Qwen2VL", *_qwen(_HYBRID, num_position_embeddings=16)),
    "Gemma 3": (
        "gemma3",
        "Gemma3",
        "Gemma3",
        {"text_config": _SLIDING, "vision_config": _SQUARE, "mm_tokens_per_image": 16}
        | {"boi_token_index": _OPEN, "eoi_token_index": _CLOSE},
        {"size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
        "<|vision_start|>",
    ),
    "Gemma 4": (
        "gemma4",
        "Gemma4",
        "Gemma4",
        _GEMMA4,
        {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        {},
        "<image>",
    ),
}


@torch.no_grad()
def save_vlm(family, text_model, folder):
    kind, processor, image_processor, settings, pixels, own, written = VLMS[family]
    named = {"image_token": "<image>", "boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
    named |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|video|>")
    tokenizer = AutoTokenizer.from_pretrained(text_model)
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    template = (_IMAGES_FIRST if family == "LLaVA" else _TURNS).replace("IMAGE", written)
    if family == "LLaVA":  # where only the processor looks
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    pixels = pixels | ({} if family == "Gemma 4" else _NORMAL)
    files = {
        "preprocessor_config.json": pixels | {"image_processor_type": f"{image_processor}ImageProcessor"},
        "processor_config.json": own | {"processor_class": f"{processor}Processor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    sizes = {"vocab_size": len(tokenizer)} | (
        {"vocab_size_per_layer_input": len(tokenizer)} if kind == "gemma4" else {}
    )
    config = shrunk(CONFIG_MAPPING[kind], settings | {"text_config": settings.get("text_config", {}) | sizes})
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    model = new_model(config)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def picture(seed, size=None, kind="PNG"):
    rng, file = np.random.default_rng(seed), io.BytesIO()
    width, height = size or rng.integers(12, 60, 2)
    PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(file, kind)
    return file.getvalue()


def chats(count, seed=0):
    """The messages, as parts, and the pictures of rows that have none, one or several."""
    rng, texts, rows = random.Random(seed), iter(sentences(4 * count, seed, longest=3)), []

    def turn(role, *parts):
        return {
            "role": role,
            "content": [{"type": "image"} if e is None else {"type": "text", "text": e} for e in parts],
        }

    for number in range(count):
        messages = [turn("user", *[None] * (number % 4 > 0), next(texts)), turn("assistant", next(texts))]
        if number % 4 == 3:
            messages += [turn("user", *[next(texts)] * (number % 8 == 3), None), turn("assistant", next(texts))]
        rows.append((messages, [picture(rng.getrandbits(32)) for _ in range((number % 4 + 1) // 2)]))
    return rows


def write_chats(path, rows, group=None):
    stored = [[{"bytes": each, "path": None} for each in images] for _, images in rows]
    return write(path, group, messages=[messages for messages, _ in rows], images=stored)


def processor_of(folder):
    """transformers' own. Its parts for video and sound would need torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer, file = AutoTokenizer.from_pretrained(folder), folder / "chat_template.json"
    settings["chat_template"] = tokenizer.chat_template or json.loads(file.read_text())["chat_template"]
    parts = {"tokenizer": tokenizer, "image_processor": transformers.AutoImageProcessor.from_pretrained(folder)}
    return lenient(**dict.fromkeys(kind.get_attributes()) | parts | settings)


def inputs_of(processor, messages, images):
    text = processor.tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, tokenize=False)
    pictures = [[load_image(PIL.Image.open(io.BytesIO(each))) for each in images]] if images else None
    return processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")


def loaded(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
