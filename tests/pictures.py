"""Tiny vision-language models with real processors, rows with pictures, and what plain transformers makes of those."""

import io
import json
import random
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
import transformers
from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.image_utils import load_image

from benchmarks.families import shrunk
from packing.model.weights.load import new_model
from tests.support import config_of, segments_of, sentences, write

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
# The ids that these get in the tokenizer of the `model` fixture.
IMAGE = 322
_VISION_START = 323
_VISION_END = 324
_VIDEO = 325

TRAIN_VISION = ("model.vision_tower=full", "model.projector=full")

_NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "do_normalize": True}
_SQUARE = {"image_size": 16, "patch_size": 4}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_DEEPSTACK = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [2, 1, 1]}


@dataclass(frozen=True)
class VlmFamily:
    """What a tiny checkpoint of a family is made from."""

    model_type: str
    config: dict
    processor: str  # its class is this and "Processor"
    processor_config: dict
    image_processor: str  # its class is this and "ImageProcessor"
    image_processor_config: dict
    image_mark: str = "<image>"  # what the chat template writes for an image


def _tiled(model_type, processor):
    return VlmFamily(
        model_type=model_type,
        config={"scale_factor": 2, "vision_config": _SQUARE},
        processor=processor,
        processor_config={"image_seq_len": 4},
        image_processor=processor,
        image_processor_config={"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}} | _NORMALIZATION,
    )


def _qwen(model_type, processor, text=None, vision=None):
    sizes = {"shortest_edge": 128, "longest_edge": 1024}
    return VlmFamily(
        model_type=model_type,
        config={
            "text_config": {"rope_parameters": _ROPE} | (text or {}),
            "vision_config": {"patch_size": 4} | (vision or {}),
            "vision_start_token_id": _VISION_START,
            "vision_end_token_id": _VISION_END,
            "video_token_id": _VIDEO,
        },
        processor=processor,
        processor_config={},
        image_processor="Qwen2VL",
        image_processor_config={"patch_size": 4, "size": sizes} | _NORMALIZATION,
        image_mark="<|vision_start|><image><|vision_end|>",
    )


VLMS = {
    "SmolVLM": _tiled("smolvlm", "SmolVLM"),
    "Idefics3": _tiled("idefics3", "Idefics3"),
    "LLaVA": VlmFamily(
        model_type="llava",
        config={"vision_config": _SQUARE | {"patch_size": 8}},
        processor="Llava",
        processor_config={
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        image_processor="CLIP",
        image_processor_config={"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
        | _NORMALIZATION,
    ),
    "Qwen2-VL": _qwen("qwen2_vl", "Qwen2VL"),
    "Qwen2.5-VL": _qwen("qwen2_5_vl", "Qwen2_5_VL", vision={"window_size": 16, "fullatt_block_indexes": [1]}),
    "Qwen3-VL": _qwen("qwen3_vl", "Qwen3VL", text={"head_dim": 8}, vision=_DEEPSTACK),
    "Qwen3-VL-MoE": _qwen("qwen3_vl_moe", "Qwen3VL", text={"head_dim": 8}, vision=_DEEPSTACK),
    "Qwen3.5": _qwen("qwen3_5", "Qwen3VL", text=_HYBRID, vision={"num_position_embeddings": 16}),
    "Gemma 3": VlmFamily(
        model_type="gemma3",
        config={
            "text_config": _SLIDING,
            "vision_config": _SQUARE,
            "mm_tokens_per_image": 16,
            "boi_token_index": _VISION_START,
            "eoi_token_index": _VISION_END,
        },
        processor="Gemma3",
        processor_config={"image_seq_length": 16},
        image_processor="Gemma3",
        image_processor_config={"size": {"height": 16, "width": 16}} | _NORMALIZATION,
        image_mark="<|vision_start|>",
    ),
    "Gemma 4": VlmFamily(
        model_type="gemma4",
        config={
            "text_config": _SLIDING
            | {"global_head_dim": 32, "use_bidirectional_attention": "vision", "pad_token_id": 0},
            "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 128},
            "boi_token_id": _VISION_START,
            "eoi_token_id": _VISION_END,
        },
        processor="Gemma4",
        processor_config={},
        image_processor="Gemma4",
        image_processor_config={"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
}


def save_vlm(name, text_model, folder):
    """Save a random model of a family in `folder`, with its processor and the tokenizer of `text_model`."""
    family = VLMS[name]
    vocab_size = _save_tokenizer(family, text_model, folder)
    image_processor = family.image_processor_config | {
        "image_processor_type": f"{family.image_processor}ImageProcessor"
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    processor = family.processor_config | {"processor_class": f"{family.processor}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    _random_model(family, vocab_size).save_pretrained(folder)
    return folder


def _save_tokenizer(family, text_model, folder):
    """Save the tokenizer with the image tokens and a chat template, and return the size of its vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(text_model)
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    named = {"image_token": "<image>", "boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
    named |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|video|>")
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    if family.model_type == "llava":  # its template is in a file that only the processor reads
        template = _IMAGES_FIRST.replace("IMAGE", family.image_mark)
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        tokenizer.chat_template = _TURNS.replace("IMAGE", family.image_mark)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


@torch.no_grad()
def _random_model(family, vocab_size):
    text_config = family.config.get("text_config", {}) | {"vocab_size": vocab_size}
    if family.model_type == "gemma4":
        text_config["vocab_size_per_layer_input"] = vocab_size
    config = shrunk(CONFIG_MAPPING[family.model_type], family.config | {"text_config": text_config})
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    model = new_model(config)
    for weight in model.parameters():  # so that no part starts at zero, where a fault in it would not show
        weight += 0.1 * torch.randn_like(weight)
    return model


def picture(seed, size=None, kind="PNG"):
    """Return the bytes of an image file of noise. Without `size`, each side has 12 to 59 pixels."""
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(12, 60, 2)
    file = io.BytesIO()
    PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(file, kind)
    return file.getvalue()


def chats(count, seed=0):
    """Make (messages, pictures) rows. Of every four, one has no picture, two have one, and the last has two turns."""
    rng = random.Random(seed)
    texts = iter(sentences(4 * count, seed, longest=3))
    image = {"type": "image"}

    def text():
        return {"type": "text", "text": next(texts)}

    def exchange(*question):
        return [{"role": "user", "content": list(question)}, {"role": "assistant", "content": [text()]}]

    rows = []
    for number in range(count):
        messages = exchange(text()) if number % 4 == 0 else exchange(image, text())
        if number % 4 == 3:
            words = text()
            messages += exchange(words, image) if number % 8 == 3 else exchange(image)
        images = sum(message["content"].count(image) for message in messages)
        rows.append((messages, [picture(rng.getrandbits(32)) for _ in range(images)]))
    return rows


def write_chats(path, rows, group=None):
    stored = [[{"bytes": image, "path": None} for image in images] for _, images in rows]
    return write(path, group, messages=[messages for messages, _ in rows], images=stored)


def processor_of(folder):
    """Load transformers' own processor without its parts for video and sound, which would need torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    processor_class = getattr(transformers, settings.pop("processor_class"))
    lenient = type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    template = tokenizer.chat_template or json.loads((folder / "chat_template.json").read_text())["chat_template"]
    parts = dict.fromkeys(processor_class.get_attributes())
    parts |= {"tokenizer": tokenizer, "image_processor": transformers.AutoImageProcessor.from_pretrained(folder)}
    return lenient(**parts | settings | {"chat_template": template})


def inputs_of(processor, messages, images):
    """Return what the processor makes of one row."""
    text = processor.tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, tokenize=False)
    pictures = [[load_image(PIL.Image.open(io.BytesIO(image))) for image in images]] if images else None
    return processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")


def loaded(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def picture_config(folder, tmp_path, rows, **train):
    """Write the rows, and make a config whose first step has them all unless `train` says otherwise."""
    source = write_chats(tmp_path / "rows.parquet", rows)
    train = {"packs_per_step": 64, **train}
    return config_of(folder, source, seq_len=224, train=train, run={"dir": str(tmp_path / "run")})


def loss_of_each_row_alone(model, processor, rows, packs):
    """Return the mean loss of plain transformers on the packs' rows. Only the targets are taken from the packs."""
    total = 0
    for (_, _, row), ids, labels in segments_of(packs):
        inputs = inputs_of(processor, *rows[row])
        assert inputs["input_ids"][0].tolist() == ids
        total += F.cross_entropy(model(**inputs).logits[0, :-1], torch.tensor(labels[1:]), reduction="sum")
    return total / packs.segment_targets.sum()
