"""Tiny bases as the hub has them, and exports of them with neither Ray nor a step of training."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks.families import TINY_VALUES
from packing.checkpoint.record import History
from packing.checkpoint.tensor_store import TensorStore
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.loading.build import build
from packing.engine.loading.initial_weights import LazyModel
from packing.engine.state import model_tensors
from packing.exporting.mirror import mirror_base
from packing.exporting.model_folder import PRETRAINED, write_model
from packing.storage.location import Location
from packing.training.worker.settings import engine_settings, initial_weights
from tests.support import ROOT

TRANSFORMERS_4 = ROOT / ".venv-transformers4"  # see the Makefile
CPU = torch.device("cpu")

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_QWEN3_VL = {"text_config": _MROPE | {"head_dim": 8}, "vision_config": {"deepstack_visual_indexes": [0]}}
_SMALL_IMAGES = {"image_size": 16, "patch_size": 4}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
# By model type: the class, and its own settings in the spelling of transformers 4.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"rope_theta": 100_000.0, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {}),
    "mixtral": ("MixtralForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {"num_experts": 12}),  # "10" sorts before "2"
    "gpt_oss": ("GptOssForCausalLM", _SLIDING),
    "deepseek_v3": ("DeepseekV3ForCausalLM", {"num_key_value_heads": 4, "first_k_dense_replace": 1}),
    "nemotron": ("NemotronForCausalLM", {}),
    "falcon": ("FalconForCausalLM", {}),
    "gpt2": ("GPT2Model", {}),  # as on the hub: no head, and no prefix
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _SLIDING, "vision_config": _SMALL_IMAGES, "mm_tokens_per_image": 16},
    ),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", {"text_config": _MROPE}),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", _QWEN3_VL),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", _QWEN3_VL),
    "mistral3": ("Mistral3ForConditionalGeneration", {"vision_config": _SMALL_IMAGES}),
    "llava": ("LlavaForConditionalGeneration", {"vision_config": _SMALL_IMAGES}),
    "smolvlm": ("SmolVLMForConditionalGeneration", {"vision_config": _SMALL_IMAGES}),
    "llama4": ("Llama4ForConditionalGeneration", {"vision_config": _SMALL_IMAGES}),
    "phi3": ("Phi3ForCausalLM", {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 13}),
    "qwen3_next": ("Qwen3NextForCausalLM", _HYBRID),
    "minimax": ("MiniMaxForCausalLM", _HYBRID),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", {"layer_types": ["mamba", "attention"]}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "jamba": ("JambaForCausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "falcon_h1": ("FalconH1ForCausalLM", {"mamba_d_ssm": 64}),
    "recurrent_gemma": ("RecurrentGemmaForCausalLM", {"num_hidden_layers": 3}),
    "mamba": ("MambaForCausalLM", {}),
    "mamba2": ("Mamba2ForCausalLM", {"num_heads": 4}),
    "bloom": ("BloomForCausalLM", {}),
    "whisper": ("WhisperForConditionalGeneration", {"decoder_start_token_id": 0, "encoder_layers": 1}),
}
# Other ways to store a model: the family, and the options of `save_pretrained`.
STORED_OTHERWISE = {
    "llama_bin": ("llama", {"safe_serialization": False}),
    "mixtral_bin_shards": ("mixtral", {"safe_serialization": False, "max_shard_size": 50_000}),
    "qwen3_moe_shards": ("qwen3_moe", {"max_shard_size": 50_000}),
}


def run_transformers4(command, **request):
    """Call a function of transformers4.py, in a process that has that version."""
    if not (TRANSFORMERS_4 / "transformers").is_dir():
        pytest.skip(f"`make test` installs transformers 4.57 in {TRANSFORMERS_4}")
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("transformers4.py"), command],
        input=json.dumps(request, default=str),
        env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr


def write_bases(folder, tokenizer_file):
    families = {name: (*family, {}) for name, family in FAMILIES.items()}
    families |= {name: (*FAMILIES[family], options) for name, (family, options) in STORED_OTHERWISE.items()}
    by_field = TINY_VALUES | {"encoder_attention_heads": 4}
    run_transformers4("write", folder=folder, families=families, by_field=by_field, tokenizer_file=tokenizer_file)


def stored_tensors(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= load_file(file)
    for file in Path(folder).glob("pytorch_model*.bin"):
        tensors |= torch.load(file)
    assert tensors, f"{folder} has no weights"
    return tensors


def with_base(job, base):
    """Return the job on another base that has the same tokenizer. A new job would sample the data again."""
    source = replace(job.model.source, name=str(base))
    return replace(job, model=replace(job.model, source=source, digest=source.digest()))


def build_model(job):
    settings = engine_settings(job.config)
    lazy_model = LazyModel(initial_weights(job), lambda _text: None, CPU)
    return build(lazy_model, settings, ParallelLayout.of(settings, CPU), CPU, torch.float32)


def check(job, built):
    return mirror_base(built, initial_weights(job), log=lambda _text: None)


def export_changed(job, out, change, before_export=lambda: None):
    """On every rank: build and check the job's model, call `change` on it in place of training, save and export."""
    built = build_model(job)
    mirror = check(job, built)
    model = built.packed.model
    with torch.no_grad():
        change(model)
    tensors = model_tensors(model, adapter_only=bool(job.config.model.lora)) | mirror.tensors
    store = TensorStore(Location.of(f"{out}-checkpoint"))
    store.save({name: tensor for name, tensor in tensors.items() if not tensor.is_meta}, dist.group.WORLD)
    if dist.get_rank() == 0:
        for name, data in (mirror.files | job.model.processor_files | job.model.tokenizer_files).items():
            (store.folder / PRETRAINED / name).write(data)
        before_export()
        write_model(store, job.record(job.start, History(), built.fresh_tokens, None), Location.of(out))
    return model


def negate_trained_weights(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.neg_()


def randomize_adapter(model):
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.normal_(std=0.1)
