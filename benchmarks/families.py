"""A tiny model of each family. `python -m benchmarks.families` rewrites their table in docs/models.md."""

import collections
import copy
import dataclasses
import re

import numpy as np
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING

from benchmarks.common import ROOT
from packing.model.batch import make_batch
from packing.model.isolation.prepare import prepare
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel
from packing.model.weights.load import new_model

VOCAB = 320
SEQ_LEN = 64
LENGTHS = [29, 1, 14, 13, 5, 2]  # 14 and 13 share a group, and no document begins on the edge of a block
# A config's field gets the value of the first pattern that it matches, unless its family says otherwise.
TINY_VALUES = {
    r"(ngram_)?vocab_size.*": VOCAB,
    r"(bos|eos)_token_id": 0,
    r"pad_token_id": VOCAB - 1,
    r"(image|video|audio|vision_start|vision_end|bo[ia]|eo[ia])_token_(id|index)": VOCAB - 1,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
    r".*(dropout|pdrop)": 0.0,
    r"(hidden|embedding)_size|d_model|n_embd|lru_width|.*embed_dim|word_embed_proj_dim": 32,
    r"out_hidden_size|projector_.*_dim|vision_output_dim": 32,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size": 40,
    r"n(um)?_(hidden_)?layers?|decoder_layers|depth": 2,
    r"index(er)?_n_heads": 16,  # the scores of fewer would tie
    r"n_groups?|topk_group|num_expert_group|n_shared_experts|indexer_kv_heads": 1,
    r"(.*_)?num_key(_value)?_heads|num_experts_per_tok(en)?|top_k_experts|o_groups|heads_per_ngram": 2,
    r"mamba_n(um)?_heads|mamba_(d_head|head_dim)|.*state_size|mamba_d_state|.*chunk_size|.*_dt_rank": 8,
    r"(.*_)?n(um)?_(attention_|value_)?heads?|decoder_attention_heads|(num|n)_(local_|routed_)?experts": 4,
    r".*head_dim|.*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    r"sliding_window|attention_window_size|index_topk|indexer_budget": 8,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_GEMMA4 = {"layer_types": _SLIDING["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
# By a family's name in the table: its model type in transformers, and the settings that only it needs.
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", {}),
    "gpt-oss": ("gpt_oss", _SLIDING),
    "DeepSeek V3": ("deepseek_v3", _LATENT),
    "Nemotron": ("nemotron", {}),
    "Falcon": ("falcon", {}),
    "GPT-2": ("gpt2", {}),
    "Gemma 3": ("gemma3", {"text_config": _SLIDING}),
    "Gemma 4": ("gemma4", {"text_config": _GEMMA4 | {"global_head_dim": 32}, "vision_config": {}}),
    "Qwen2.5-VL": ("qwen2_5_vl", {"text_config": _MROPE}),
    "Qwen3-VL": ("qwen3_vl", {"text_config": _MROPE | {"head_dim": 8}}),
    "Mistral 3": ("mistral3", {}),
    "LLaVA": ("llava", {}),
    "SmolVLM": ("smolvlm", {}),
    "Llama 4": ("llama4", {"text_config": {"no_rope_layers": [1, 0], "floor_scale": 16}}),
    "Phi-3 with LongRoPE": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 13}),
    "Qwen3-Next": ("qwen3_next", _HYBRID),
    "Qwen3.5": ("qwen3_5", {"text_config": _HYBRID}),
    "Qwen4-MoE": ("qwen4_moe_text", _INDEXED | {"ple_layer_ids": [1]}),
    "Kimi Linear": ("kimi_linear", _HYBRID | _LATENT),
    "MiniMax": ("minimax", _HYBRID),
    "Nemotron-H": ("nemotron_h", {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}),
    "Granite 4": ("granitemoehybrid", _HYBRID),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "Jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "Falcon-H1": ("falcon_h1", {"mamba_d_ssm": 64}),
    "RecurrentGemma": ("recurrent_gemma", {"num_hidden_layers": 3}),
    "Mamba": ("mamba", {}),
    "Mamba 2": ("mamba2", {"num_heads": 4}),
    "DeepSeek V3.2": ("deepseek_v32", _LATENT),
    "GLM-5": ("glm_moe_dsa", _LATENT | {"indexer_types": ["full", "shared"]}),
    "DeepSeek V4": (
        "deepseek_v4",
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
            "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 12},
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.5,
        },
    ),
    "MiniMax-M3": (
        "minimax_m3_vl_text",
        {"layer_types": ["full_attention", "minimax_m3_sparse"], "rotary_dim": 8, "index_n_heads": 2}
        | {"index_block_size": 4, "index_topk_blocks": 2},
    ),
    "Bloom": ("bloom", {}),
    "Whisper's decoder": ("whisper", {"decoder_start_token_id": 0}),
}


def shrunk(config_class, settings):
    """Make a config of this class with tiny sizes, in its sub-configs too. `settings` take precedence."""
    default = config_class()
    values = {}
    for field in dataclasses.fields(config_class):
        name = field.name
        if name in config_class.sub_configs and (name in settings or getattr(default, name) is not None):
            default_part = getattr(default, name)
            part_class = config_class.sub_configs[name] if default_part is None else type(default_part)
            values[name] = shrunk(part_class, settings.get(name, {}))
            continue
        for pattern, tiny_value in TINY_VALUES.items():
            if re.fullmatch(pattern, name):
                values[name] = tiny_value
                break
    for name, value in settings.items():
        if name not in config_class.sub_configs:
            values[name] = copy.deepcopy(value)
    return config_class(**values)


def family_config(name, **changes):
    model_type, settings = FAMILIES[name]
    return shrunk(CONFIG_MAPPING[model_type], settings | changes)


@torch.no_grad()
def family_model(name, **changes):
    """Make a family's model, with weights under which every layer matters and a scan remembers. A leak then shows."""
    torch.manual_seed(0)
    model = new_model(family_config(name, **changes))
    for weight_name, weight in model.named_parameters():
        if re.search("A_log|dt_(proj.)?bias", weight_name):
            weight.fill_(-1.5)  # a slow decay
        else:
            noise = 0.4 if "conv" in weight_name else 0.1
            weight += torch.randn_like(weight) * noise
    model.set_attn_implementation("eager")
    return model


def loss_alone(model, ids, lengths):
    """Return the summed loss that plain transformers gives, on one document at a time."""
    total = 0
    for document in torch.as_tensor(ids).long().split(list(lengths)):
        logits = model(input_ids=document[None], use_cache=False).logits[0, :-1]
        total = total + F.cross_entropy(logits, document[1:], reduction="sum")
    return total


def gradient_error(model, reference):
    """Return the largest relative error of any weight's gradient.

    A gradient that is nearly zero is measured against a thousandth of the largest one.
    """
    pairs = [
        (_gradient_of(weight), _gradient_of(reference.get_parameter(name))) for name, weight in model.named_parameters()
    ]
    least_norm = 1e-3 * max(expected.norm() for _, expected in pairs)
    errors = [(actual - expected).norm() / max(expected.norm(), least_norm) for actual, expected in pairs]
    return torch.stack(errors).max().item()  # unlike Python's `max`, it keeps a NaN


def _gradient_of(weight):
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def way_of(model):
    """Say how a prepared model keeps its documents apart, in the words of the table's first column."""
    regroupings = regrouped(model).values()
    if not regroupings:
        return "Varlen attention alone"
    if any(regrouping.whole for regrouping in regroupings):
        return "The whole decoder on groups"
    parts = set()
    for regrouping in regroupings:
        if regrouping.limit < np.inf:
            parts.add("rotary embedding")
        elif regrouping.attends:
            parts.add("attention")
        else:
            parts.add("scans and convolutions")
    return f"On groups: {'; '.join(sorted(parts))}"


def make_table():
    """Print how far each family's packed gradient is from that of its documents alone. Return the Markdown table."""
    ids = np.random.default_rng(0).integers(1, VOCAB - 1, sum(LENGTHS))
    errors_by_way = collections.defaultdict(dict)
    for name in FAMILIES:
        model = family_model(name)
        reference = copy.deepcopy(model)
        packed = PackedModel(model)
        prepare(packed, SEQ_LEN, torch.float32)
        packed(make_batch(ids, ids, np.array(LENGTHS), torch.device("cpu"))).total.backward()
        loss_alone(reference, ids, LENGTHS).backward()
        errors_by_way[way_of(model)][name] = gradient_error(model, reference)

    lines = ["| Isolated by | Families |", "|---|---|"]
    for way, errors in errors_by_way.items():
        lines.append(f"| {way} | {', '.join(errors)} |")
        print(f"{way}: the largest error of a gradient is {max(errors.values()):.0e}")
    return "\n".join(lines)


def main():
    table = make_table()
    page = ROOT / "docs/models.md"
    page.write_text(re.sub(r"\| Isolated by \|.*?(?=\n\n)", lambda _: table, page.read_text(), flags=re.DOTALL))
    print(table)


if __name__ == "__main__":
    main()
