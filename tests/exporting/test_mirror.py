"""An export is its base, trained: on bases that transformers 4.57 wrote, as it did the hub's."""

import json
import re
import shutil
import traceback

import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Gemma3ForConditionalGeneration,
)

import packing
from benchmarks import families
from packing.compat import conversion
from packing.core.errors import PackingError
from packing.engine.loading import blueprint
from packing.model.weights.load import load_model
from packing.model.weights.ties import is_tied
from tests.exporting.hub_bases import (
    FAMILIES,
    STORED_OTHERWISE,
    TRANSFORMERS_4,
    build_model,
    check,
    export_changed,
    negate_trained_weights,
    randomize_adapter,
    run_transformers4,
    stored_tensors,
    with_base,
    write_bases,
)
from tests.formats.chats import exchange
from tests.support import config_of
from tests.training.ranks import Run, in_fork, job_of, on_ranks, patch_rank

pytestmark = pytest.mark.slow

BASES = [*FAMILIES, *STORED_OTHERWISE]
DDP = "train.sharding=ddp"
FSDP = "train.sharding=fsdp"
LORA = "model.lora.rank=2"
# What a run on text leaves as it is: towers, Whisper's encoder, and buffers.
UNTRAINED = re.compile(r"vision|visual|projector|connector|^model\.encoder|e_score_correction_bias|slope_rate|_decay$")
CHAT = exchange("the cat sat on the mat and then the dog ran", "a red dog<plan>")


@pytest.fixture(scope="module")
def bases(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    write_bases(folder, model / "tokenizer.json")
    return folder


@pytest.fixture(scope="module")
def job_on(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unused")

    def make(base, *overrides):
        return job_of(config_of(base, corpus / "0.parquet", train={"max_steps": 1}), f"run.dir={folder}", *overrides)

    return make


def merged_by_peft(model):
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        layer.merge()
    return {name.replace(".base_layer", ""): weight for name, weight in model.named_parameters() if "lora_" not in name}


@pytest.fixture(scope="module")
def exports(bases, job_on, tmp_path_factory):
    """From a base and a way to train it to the export's folder. One group of ranks makes all exports of a way."""
    folder = tmp_path_factory.mktemp("exports")
    jobs = {
        "fsdp": job_on(bases / "llama", FSDP),
        "full": job_on(bases / "llama", DDP),
        "lora": job_on(bases / "llama", DDP, LORA),
    }

    def export_all(ways):
        failures = {}
        for way in ways:
            for name in BASES:
                out = folder / f"{name}-{way}"
                try:
                    change = randomize_adapter if way == "lora" else negate_trained_weights
                    model = export_changed(with_base(jobs[way], bases / name), out, change)
                    if way == "lora":
                        torch.save(merged_by_peft(model), f"{out}.pt")
                except Exception:
                    failures[name, way] = traceback.format_exc()
        return failures

    failures = on_ranks(2, lambda: export_all(["fsdp"]))[0] | on_ranks(1, lambda: export_all(["full", "lora"]))[0]

    def export_of(name, way):
        assert (name, way) not in failures, failures[name, way]
        return folder / f"{name}-{way}"

    return export_of


def shapes_of(folder):
    return {name: tensor.shape for name, tensor in stored_tensors(folder).items()}


def other_files(folder):
    return {
        file.name: file.read_bytes()
        for file in folder.iterdir()
        if not re.match(r"(pytorch_)?model|packing", file.name)
    }


def json_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_every_family_that_transformers_4_has_is_among_the_bases(bases):
    model_types = {model_type for model_type, _settings in families.FAMILIES.values()}
    known = {model_type for model_type in model_types if (TRANSFORMERS_4 / "transformers/models" / model_type).is_dir()}
    assert len(known) > 20 and known <= {json_of(bases / name)["model_type"] for name in FAMILIES}


@pytest.mark.parametrize("way", ["full", "fsdp"])
@pytest.mark.parametrize("name", BASES)
def test_a_full_run_exports_the_bases_tensors_with_each_value_in_its_place(bases, exports, name, way):
    base = stored_tensors(bases / name)
    expected = {key: tensor if UNTRAINED.search(key) else -tensor for key, tensor in base.items()}
    torch.testing.assert_close(stored_tensors(exports(name, way)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", BASES)
def test_a_merge_has_the_bases_tensors_and_loads_as_what_peft_merges(bases, exports, name):
    out = exports(name, "lora")
    assert shapes_of(out) == shapes_of(bases / name)
    expected = torch.load(f"{out}.pt")
    loaded = load_model(str(out), AutoConfig.from_pretrained(out), torch.float32)
    torch.testing.assert_close({key: loaded.get_parameter(key) for key in expected}, expected, atol=1e-6, rtol=0)
    merged = stored_tensors(out)
    for key, tensor in stored_tensors(bases / name).items():
        assert not UNTRAINED.search(key) or torch.equal(merged[key], tensor)


@pytest.mark.parametrize("name", BASES)
def test_the_other_files_are_the_bases_own_bytes(bases, exports, name):
    assert other_files(exports(name, "lora")) == other_files(exports(name, "full")) == other_files(bases / name)


def export_once(job, out, change=negate_trained_weights, ranks=1, **options):
    def export():
        export_changed(job, out, change, **options)

    on_ranks(ranks, export)
    return out


def train_nothing(_model):
    pass


@pytest.mark.parametrize("way", [(DDP,), (FSDP,), (FSDP, LORA)], ids=["ddp", "fsdp", "lora"])
def test_a_head_that_the_config_calls_tied_survives_new_tokens(bases, job_on, tmp_path, way):
    base = bases / "mistral3"
    assert AutoConfig.from_pretrained(base).tie_word_embeddings
    out = export_once(job_on(base, "model.add_tokens=['<new>']", *way), tmp_path / "out", train_nothing, ranks=2)
    for name in ("language_model.lm_head.weight", "language_model.model.embed_tokens.weight"):
        stored = stored_tensors(base)[name]
        torch.testing.assert_close(stored_tensors(out)[name], torch.cat([stored, stored.mean(0, keepdim=True)]))


@pytest.mark.parametrize("name", ["mistral3", "gemma3", "llava", "qwen2_5_vl", "llama", "gpt2"])
def test_a_plan_has_a_second_end_where_the_files_have_one(bases, name):
    config = AutoConfig.from_pretrained(bases / name)
    planned = blueprint.Blueprint(config).guess_untied().skeleton()
    assert is_tied(planned) == is_tied(load_model(str(bases / name), config, "auto"))


@pytest.fixture
def predicting_base(bases, tmp_path):
    """A base with a multi-token prediction layer, which transformers does not load."""
    base = shutil.copytree(bases / "qwen3_next", tmp_path / "base")
    extra = {"mtp.fc.weight": torch.randn(32, 64), "mtp.positions": torch.arange(5)}
    save_file(stored_tensors(base) | extra, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", mtp_num_hidden_layers=1)
    return base


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_carries_over_what_never_loaded_and_a_full_one_needs_no_base(predicting_base, corpus, tmp_path, lora):
    expected = stored_tensors(predicting_base)
    files = other_files(predicting_base)
    config = config_of(predicting_base, corpus, train={"max_steps": 1, "lr": 0, "packs_per_step": 2})
    settings = ["model.lora.rank=2"] if lora else [FSDP, "run.export_every=1"]
    run = Run(config, tmp_path / "run", *settings, ranks=1 if lora else 2)
    assert "Export check passed" in run.notices and "does not load 2 more, such as mtp.fc.weight" in run.notices
    snapshots = list(run.folder.glob("snapshots/*"))
    assert len(snapshots) == (not lora)
    if not lora:
        shutil.rmtree(predicting_base)
    packing.export(run.folder, out=tmp_path / "out")
    for folder in (tmp_path / "out", *snapshots):
        torch.testing.assert_close(stored_tensors(folder), expected, atol=0, rtol=0)
        assert other_files(folder) == files


def test_from_scratch_has_a_folders_names_and_tells_the_config_what_it_lacks(predicting_base, bases, job_on, tmp_path):
    job = job_on(predicting_base, DDP, "model.from_scratch=true")
    out = export_once(job, tmp_path / "out")
    assert shapes_of(out) == shapes_of(bases / "qwen3_next")
    assert json_of(out) == json_of(predicting_base) | {"mtp_num_hidden_layers": 0}
    for name in ("gemma3", "qwen3_vl_moe"):
        assert shapes_of(export_once(with_base(job, bases / name), tmp_path / name)) == shapes_of(bases / name)


def test_from_scratch_needs_no_readable_weights(predicting_base, job_on, tmp_path):
    (predicting_base / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    out = export_once(job_on(predicting_base, DDP, "model.from_scratch=true"), tmp_path / "out")
    load_model(str(out), AutoConfig.from_pretrained(out), "auto")


def test_an_unloaded_embedding_grows_with_the_vocabulary(predicting_base, job_on, tmp_path):
    embedding = torch.randn(320, 32)
    tensors = stored_tensors(predicting_base) | {"mtp.embed_tokens.weight": embedding}
    save_file(tensors, predicting_base / "model.safetensors", {"format": "pt"})
    out = export_once(job_on(predicting_base, DDP, "model.add_tokens=['<new>']"), tmp_path / "out")
    grown = stored_tensors(out)["mtp.embed_tokens.weight"]
    torch.testing.assert_close(grown, torch.cat([embedding, embedding.mean(0, keepdim=True)]))


def test_layers_that_an_override_removes_are_not_carried_over(bases, job_on, tmp_path):
    base = bases / "granitemoehybrid"
    out = export_once(job_on(base, DDP, "model.overrides.num_hidden_layers=1"), tmp_path / "out")
    assert shapes_of(out) == {name: shape for name, shape in shapes_of(base).items() if "layers.1." not in name}
    assert json_of(out) == json_of(base) | {"num_hidden_layers": 1, "layer_types": ["mamba"]}


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_that_does_not_list_the_bases_tensors_follows_the_base(bases, job_on, tmp_path, lora):
    job = job_on(bases / "llama", DDP, *[LORA] * lora)
    for name in ("mistral3", "gemma3"):
        listing = tmp_path / f"{name}-checkpoint/pretrained/base_tensors.json"
        out = export_once(with_base(job, bases / name), tmp_path / name, train_nothing, before_export=listing.unlink)
        torch.testing.assert_close(stored_tensors(out), stored_tensors(bases / name), atol=0, rtol=0)


def test_an_fp8_base_exports_every_tensor_in_full_precision_and_no_scale(bases, job_on, tmp_path):
    base = shutil.copytree(bases / "llama", tmp_path / "base")
    expected = stored_tensors(base) | {"mtp.up_proj.weight": torch.randn(40, 32)}
    stored = dict(expected)
    for name in [name for name in expected if "_proj" in name]:
        stored[name] = expected[name].to(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-2, 2, (expected[name].shape[0] // 8, expected[name].shape[1] // 8))
        stored[f"{name}_scale_inv"] = scales
        expected[name] = stored[name].float() * torch.kron(scales, torch.ones(8, 8))
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    for way in ([DDP], [DDP, LORA]):
        out = export_once(job_on(base, *way), tmp_path / f"out{len(way)}", train_nothing)
        torch.testing.assert_close(stored_tensors(out), expected, atol=0, rtol=0)
        assert json_of(out) == json_of(bases / "llama")


@pytest.mark.parametrize("way", [(DDP,), (FSDP,), (FSDP, LORA)], ids=["ddp", "fsdp", "lora"])
def test_a_tower_that_is_stored_in_4_bits_stays_frozen_and_is_exported_whole(bases, job_on, tmp_path, way):
    def store_in_4_bits():
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        model = Gemma3ForConditionalGeneration.from_pretrained(bases / "gemma3", **options)
        model.save_pretrained(base)
        return model.dequantize(torch.float32).model.vision_tower.encoder.layers[0].mlp.fc1.weight.detach()

    base = shutil.copytree(bases / "gemma3", tmp_path / "base")
    expected = in_fork(store_in_4_bits)
    exported = stored_tensors(export_once(job_on(base, *way), tmp_path / "out"))
    assert shapes_of(tmp_path / "out") == shapes_of(bases / "gemma3")
    torch.testing.assert_close(exported["vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"], expected)


def test_the_decoders_settings_are_changed_wherever_the_config_has_them(bases, job_on, tmp_path):
    settings = (DDP, "model.add_tokens=['<new>']", "model.overrides.text_config={rope_theta: 5.0}")
    flat = shutil.copytree(bases / "qwen2_5_vl", tmp_path / "flat")  # as on the hub
    config = json_of(flat)
    text_config = config.pop("text_config")
    (flat / "config.json").write_text(json.dumps(text_config | config))
    out = export_once(job_on(flat, *settings), tmp_path / "out")
    assert json_of(out) == json_of(flat) | {"vocab_size": 321, "rope_theta": 5.0}

    out = export_once(job_on(bases / "llava", *settings), tmp_path / "nested")
    expected = json_of(bases / "llava")
    expected["text_config"] |= {"vocab_size": 321, "rope_theta": 5.0}
    assert json_of(out) == expected


def test_transformers_4_and_5_read_the_same_model_after_every_kind_of_change(bases, job_on, tmp_path):
    tokens = ("data.chat_template=chatml", "model.add_plain_tokens=['<plan>']")
    yarn = "model.overrides.rope_scaling={rope_type: yarn, factor: 4.0, original_max_position_embeddings: 8}"
    head_alone = (LORA, "model.lora.targets=[lm_head]")
    slow_tokenizer = shutil.copytree(bases / "llama", tmp_path / "slow-base")
    (slow_tokenizer / "tokenizer.json").unlink()
    cases = {
        "changed": job_on(bases / "llama", DDP, *tokens, yarn),
        "slow": job_on(slow_tokenizer, DDP, *tokens),
        "untied": job_on(bases / "llama", DDP, *head_alone),
        "headless": job_on(bases / "gpt2", DDP, *head_alone),
    }

    def export_and_run():
        results = {}
        for name, job in cases.items():
            model = export_changed(job, tmp_path / name, randomize_adapter)
            ids = AutoTokenizer.from_pretrained(tmp_path / name).apply_chat_template(CHAT, return_tensors="pt")
            with torch.no_grad():
                results[name] = {"ids": ids["input_ids"], "logits": model.eval()(ids["input_ids"]).logits}
        return results

    (trained,) = on_ranks(1, export_and_run)
    run_transformers4("read", folders=[tmp_path / name for name in cases], chat=CHAT)
    for name, expected in trained.items():
        torch.testing.assert_close(torch.load(tmp_path / name / "read.pt"), expected, atol=1e-5, rtol=0)
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / name)(expected["ids"]).logits
        torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=0)
    for name in ("changed", "slow"):
        added = cases[name].spec.tokenizer.added
        assert {added["<plan>"], added["<|im_end|>"]} <= set(trained[name]["ids"][0].tolist())
    assert other_files(tmp_path / "changed").keys() - {"read.pt"} == other_files(bases / "llama").keys()
    assert "rope_parameters" not in json_of(tmp_path / "changed")


def tie_the_skeleton():
    patch_rank(blueprint, "untie", lambda _config: None)


def forget_a_transpose():
    patch_rank(conversion, "_settle_transposes", lambda converter, _has_model_shape: converter)


def swap_two_experts(model):
    experts = model.model.layers[1].mlp.experts.down_proj
    experts[[2, 10]] = experts[[10, 2]]


def transpose_a_frozen_weight(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.copy_(weight.T.reshape(weight.shape))


def lose_a_tower_weight(model):
    del model.packing_parked["model.multi_modal_projector.linear_1.weight"]


@pytest.mark.parametrize(
    ("name", "way", "before_build", "after_build", "words"),
    [
        ("mistral3", [FSDP], tie_the_skeleton, train_nothing, "lm_head.weight does not have the values of the base's"),
        ("qwen3_vl_moe", [DDP, LORA], forget_a_transpose, train_nothing, r"experts.down_proj would be \[4, 32, 40\]"),
        ("qwen3_moe", [DDP], lambda: None, swap_two_experts, "of the base's model.layers.1.mlp.experts.2.down_proj"),
        ("llama", [DDP, LORA], lambda: None, transpose_a_frozen_weight, "layers.1.self_attn.o_proj.weight does not"),
        ("llava", [DDP], lambda: None, lose_a_tower_weight, "has no model.multi_modal_projector.linear_1.weight"),
    ],
)
def test_the_check_fails_on_every_rank_for_a_planted_fault(bases, job_on, name, way, before_build, after_build, words):
    job = job_on(bases / name, *way)

    def failure():
        before_build()
        built = build_model(job)
        with torch.no_grad():
            after_build(built.packed.model)
        with pytest.raises(PackingError, match=f"the export check failed.*{words}"):
            check(job, built)

    on_ranks(2, failure)
