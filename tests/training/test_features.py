import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import packing
from packing.config.loading import load_config
from packing.core.errors import PackingError
from packing.engine.build import load_whole, set_precision
from packing.engine.engine import TrainStep
from packing.model.packed import PackedModel
from packing.storage.location import Location
from packing.training.trackers import Trackers
from tests.formats.chats import TEMPLATES, TOKENS, chat_config, exchange, jsonl
from tests.model.tiny import tiny_model
from tests.support import ROOT, config_of, sentences, spec_of, steps_of, write
from tests.training.ranks import Run, assert_identical, job_of, weights_of
from tests.training.reference import plain_loop, summed_losses

pytestmark = pytest.mark.slow


@pytest.fixture
def config(model, corpus):
    return config_of(
        model, corpus, train={"packs_per_step": 4, "max_steps": 4, "lr": 3e-3, "schedule": "constant", "warmup": 0}
    )


@pytest.fixture
def chats(tmp_path):
    return jsonl(
        tmp_path / "chats.jsonl", [{"messages": exchange(text, "a red bird")} for text in sentences(300, longest=4)]
    )


def test_held_out_rows_are_never_trained_on(config):
    job = job_of(config, "data.holdout=0.2", "data.block_bytes=700")
    trained, held = (
        {origin for step in steps_of(spec, epochs=2) for origin in step.packs.origins.tolist()}
        for spec in (job.spec, job.evaluation)
    )
    assert not trained & held and len(trained | held) == 300 and 40 < len(held) < 80


def test_the_best_checkpoint_is_kept_and_evaluation_can_be_capped(config, tmp_path):
    settings = (
        "data.holdout=0.3",
        "train.eval_every=1",
        "train.eval_steps=1",
        "run.keep_best=true",
        "run.keep_checkpoints=1",
    )
    Run(config, tmp_path, *settings, "train.max_steps=2")
    run = Run(config, tmp_path, *settings, "train.lr=5")
    assert min(run["eval_loss"]) == run["eval_loss"][1] and run.kept() == ["step-00000002", "step-00000004"]
    assert 200 < run["eval_target_tokens"][0] < 4 * 64


def test_document_weighting_is_the_mean_of_each_documents_mean(config, model, tmp_path):
    run = Run(config, tmp_path, "train.loss_weighting=document", "train.max_steps=1", ranks=3)
    reference = AutoModelForCausalLM.from_pretrained(model)
    each = list(summed_losses(reference, next(steps_of(spec_of(config))).packs))
    loss = torch.stack([total / count for total, count in each if count]).mean()
    loss.backward()
    assert run["loss"] == pytest.approx([loss.item()], abs=1e-5)
    assert run["grad_norm"] == pytest.approx(
        [torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item()], rel=1e-4
    )
    assert run["source_loss"][0]["corpus"] == pytest.approx(
        sum(a.item() for a, _ in each) / sum(b for _, b in each), abs=1e-5
    )


def poison(*steps):
    """Makes the loss NaN on the second rank alone, at the given steps."""
    step, forward = TrainStep.__call__, PackedModel.forward

    def poisoned_step(self, work, *rest):
        bad = work.info.number in steps and torch.distributed.get_rank() == 1
        PackedModel.forward = (
            (lambda *a: (out := forward(*a))._replace(total=out.total * torch.nan)) if bad else forward
        )
        return step(self, work, *rest)

    TrainStep.__call__ = poisoned_step


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_nan_on_one_rank_changes_no_weight_and_hangs_nothing(config, tmp_path, sharding):
    settings = (f"train.sharding={sharding}", "run.checkpoint_every=2", "run.keep_checkpoints=9")
    Run(config, tmp_path, *settings, ranks=2, stop_at=3, before=lambda: poison(3))
    assert_identical(tmp_path / "checkpoints/step-00000002", tmp_path / "checkpoints/step-00000003")
    run = Run(config, tmp_path, *settings, ranks=2)
    assert [loss is None for loss in run["loss"]] == [False, False, True, False] and run["skipped_steps"] == [
        0,
        0,
        1,
        1,
    ]
    third = list(steps_of(run.job.spec))[2].packs.origins.tolist()
    assert run["origins"] == [[run.job.spec.name_origin(*origin) for origin in sorted(set(third))]]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_several_nans_in_a_row_stop_the_run(config, tmp_path):
    with pytest.raises(PackingError, match="2 steps in a row, up to step 4"):
        Run(
            config,
            tmp_path,
            "train.max_skipped_steps=2",
            "run.checkpoint_every=1",
            ranks=2,
            before=lambda: poison(3, 4),
        )
    assert max(os.listdir(tmp_path / "checkpoints")) == "step-00000002"


def test_running_out_of_memory_names_the_keys(config, tmp_path):
    def exhaust():
        def fail(*_, **__):
            raise torch.OutOfMemoryError

        torch.optim.AdamW.step = fail

    with pytest.raises(PackingError, match=r"Out of GPU memory.*train\.activation_checkpointing"):
        Run(config, tmp_path, before=exhaust)


def test_experts_keep_their_auxiliary_loss_and_fillers_do_not_count(config, model, tmp_path):
    tiny_model("mixtral", vocab_size=320, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    common = (
        f"model.name={tmp_path / 'model'}",
        f"model.tokenizer={model}",
        "train.packs_per_step=1",
        "train.max_steps=1",
    )
    one, two = (Run(config, tmp_path / str(ranks), *common, ranks=ranks) for ranks in (1, 2))
    without = Run(config, tmp_path / "without", *common, "model.overrides.router_aux_loss_coef=0.0")
    assert one["aux_loss"] == pytest.approx(two["aux_loss"]) and one["aux_loss"][0] > 0.9 and "aux_loss" not in without
    assert one["loss"] == pytest.approx(without["loss"])
    assert pytest.approx(two["grad_norm"]) == one["grad_norm"] != pytest.approx(without["grad_norm"])


@pytest.mark.parametrize(("tied", "settings"), [(False, []), (True, ["train.sharding=fsdp"])])
def test_lora_trains_added_tokens_resumes_and_exports_both_ways(model, chats, tmp_path, tied, settings):
    from peft import PeftModel

    base = tmp_path / "base"
    tiny_model("llama", vocab_size=320, tie_word_embeddings=tied).save_pretrained(base)
    config = chat_config(base, chats, "phi3", seq_len=64, eval=[chats]) | {
        "train": {"max_steps": 6, "lr": 2e-2, "eval_steps": 1}
    }
    common = (f"model.tokenizer={model}", "model.lora.rank=4")
    Run(config, tmp_path / "run", *common, *settings, ranks=2, stop_at=3)
    run = Run(config, tmp_path / "run", *common)
    assert run["loss"] == pytest.approx(Run(config, tmp_path / "whole", *common)["loss"], abs=1e-4)
    assert all("lora_" in name or "trainable_tokens" in name for name in weights_of(run.folder))

    merged = AutoModelForCausalLM.from_pretrained(packing.export(run.folder, out=tmp_path / "merged"))
    adapted = AutoModelForCausalLM.from_pretrained(base)
    adapted.resize_token_embeddings(320 + len(TOKENS))
    adapted = PeftModel.from_pretrained(adapted, packing.export(run.folder, out=tmp_path / "adapter", adapter=True))
    for each in (merged, adapted):
        loss, targets = torch.tensor(list(summed_losses(each, next(steps_of(run.job.evaluation, 8)).packs))).sum(0)
        assert (loss / targets).item() == pytest.approx(run["eval_loss"][-1], abs=1e-4)
    rows = merged.get_input_embeddings().weight
    kept = slice(1, 320)  # the first is the EOS, whose row starts as zeros, and so trains
    assert torch.equal(rows[kept], AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight[kept])
    assert len(rows[320:].unique(dim=0)) > 2


def test_lora_freezes_weights_in_the_compute_precision(config):
    model, _ = load_whole(job_of(config, "model.lora.rank=2"), print)
    set_precision(model, torch.bfloat16)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}


def test_untrained_template_tokens_are_warned_of_or_initialised(model, chats, tmp_path):
    tokenizer, base = AutoTokenizer.from_pretrained(model), tiny_model("llama", vocab_size=340, pad_token_id=None)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    base.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<|end|>")] = 0
    for each in (tokenizer, base):
        each.save_pretrained(tmp_path / "base")
    for asked, words in (
        ("false", "Warning: the data uses <|end|>,"),
        ("true", "<|end|> start from the mean"),
    ):
        said, job = [], job_of(chat_config(tmp_path / "base", chats, "phi3"), f"model.init_untrained_tokens={asked}")
        head = load_whole(job, said.append)[0].lm_head
        assert words in said[0] and head.weight.any(dim=1).all() == (asked == "true")


def test_overrides_apply_before_the_length_check_and_are_saved(config, tmp_path):
    with pytest.raises(PackingError, match="over the limit"):
        job_of(config, "data.seq_len=8192")
    with pytest.raises(PackingError, match="Did you mean 'max_position_embeddings'"):
        job_of(config, "model.overrides.max_position_embedding=8192")
    Run(
        config,
        tmp_path / "run",
        "data.seq_len=8192",
        "train.max_steps=1",
        "train.packs_per_step=1",
        "model.overrides.rope_scaling={type: linear, factor: 2.0}",
    )
    rope = AutoConfig.from_pretrained(packing.export(tmp_path / "run", out=tmp_path / "out")).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 2.0, 10000)


CUSTOM = """
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

class {0}Config(LlamaConfig):
    model_type = "{0}"

class {0}Model(LlamaForCausalLM):
    config_class = {0}Config
"""


@pytest.mark.parametrize("kind", ["registered", "remote"])
def test_a_custom_architecture_trains_and_exports(config, model, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    tiny_model("llama", vocab_size=320).save_pretrained("base")
    settings = json.loads((tmp_path / "base/config.json").read_text()) | {"model_type": kind}
    if kind == "remote":
        settings["auto_map"] = {"AutoConfig": "code.remoteConfig", "AutoModelForCausalLM": "code.remoteModel"}
        (tmp_path / "base/code.py").write_text(CUSTOM.format(kind))
        key, refusal = "model.trust_remote_code=true", "set model.trust_remote_code=true"
    else:
        register = 'AutoConfig.register("{0}", {0}Config)\nAutoModelForCausalLM.register({0}Config, {0}Model)'
        (tmp_path / "my_models.py").write_text((CUSTOM + register).format(kind))
        key, refusal = "model.module=my_models", "cannot load"
    (tmp_path / "base/config.json").write_text(json.dumps(settings))
    common = ("model.name=base", f"model.tokenizer={model}", "train.max_steps=1")
    with pytest.raises(PackingError, match=refusal):
        job_of(config, *common)

    def keep_modules_here():
        import transformers.dynamic_module_utils

        transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")

    Run(config, tmp_path / "run", *common, key, ranks=2, before=keep_modules_here)
    out = packing.export(tmp_path / "run", out=tmp_path / "out")
    assert type(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)).__name__ == f"{kind}Model"


@pytest.mark.parametrize("recipe", ["pretrain", "chat", "full_8b", "lora", "long_context", "dpo"])
def test_each_recipe_runs_with_a_tiny_model(model, corpus, chats, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    tree = yaml.safe_load((ROOT / f"jobs/{recipe}.yaml").read_text())
    load_config(tree)
    for index, source in enumerate(tree["data"]["sources"]):
        is_chat = source == "data/chats"
        tree["data"]["sources"][index] = (source if isinstance(source, dict) else {}) | {
            "path": chats if is_chat else str(corpus)
        }
    if recipe == "dpo":
        subprocess.run([sys.executable, ROOT / "jobs/dpo_data.py", "pairs.jsonl"], check=True)
        tree["data"]["sources"] = ["pairs.jsonl"]
    tiny = [
        f"model.name={model}",
        f"model.add_tokens={json.dumps(TOKENS)}",
        f"data.chat_template={TEMPLATES / 'phi3.jinja'}",
    ]
    tiny += [f"data.seq_len={1024 if recipe == 'dpo' else 64}", "train.packs_per_step=4", "train.max_steps=3"] + [
        "data.holdout=0.1"
    ] * ("holdout" in tree["data"])
    tiny += ["train.sequence_parallel=2"] * ("sequence_parallel" in tree["train"])
    run = Run(tree, tmp_path / "run", *tiny, ranks=2)
    assert run["step"] == [1, 2, 3] and run["skipped_steps"][-1] == 0


def test_metrics_hold_utilisation_and_memory_and_the_config_is_saved(config, tmp_path):
    run = Run(config, tmp_path, "train.peak_flops=1e9")
    line, weights = (
        run.metrics[-1],
        sum(each.numel() for name, each in weights_of(tmp_path).items() if name[:6] == "model/"),
    )
    assert 0.5 < line["mfu"] * 1e9 * line["step_s"] / (6 * weights * line["tokens"]) < 1.5
    assert line["peak_memory_bytes"] > 1e8 and line["imbalance"] == pytest.approx(1)
    assert load_config(tmp_path / "resolved.yaml") == run.job.config
    assert json.loads((tmp_path / "run.json").read_text())["versions"]["torch"].startswith(torch.__version__[:4])


def test_trackers_get_each_step_offline(config, tmp_path, monkeypatch, capsys):
    offline = f"""
        WANDB_MODE=offline WANDB_ERROR_REPORTING=false WANDB_CONFIG_DIR={tmp_path} WANDB_CACHE_DIR={tmp_path}
        WANDB_DATA_DIR={tmp_path} WANDB_BASE_URL=http://127.0.0.1:9 MLFLOW_DISABLE_TELEMETRY=true
        MLFLOW_ALLOW_FILE_STORE=true MLFLOW_TRACKING_URI=file://{tmp_path}/mlruns
    """
    for each in textwrap.dedent(offline).split():
        monkeypatch.setenv(*each.split("=", 1))
    settings = load_config(config, ["run.trackers=[tensorboard, wandb, mlflow]"])
    for steps in ((1, 2, 3), (3, 4)):  # the second has resumed after step 2
        with Trackers(settings, Location.of(tmp_path), "abc") as trackers:
            for step in steps:
                trackers.on_step({"step": step, "loss": 10.0 - step, "mfu": None, "source_loss": {"a<b": 1.0}})
    assert "failed" not in capsys.readouterr().err

    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    wandb.teardown()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [(1, 9), (2, 8), (3, 7), (4, 6)]
    (run,) = mlflow.search_runs(output_format="list")
    assert run.data.metrics == {"loss": 6.0, "source_loss/a_b": 1.0}
    assert all(
        b"source_loss/a_b" in file.read_bytes()
        for file in [*tmp_path.glob("wandb/offline-run-*/run-abc.wandb")] or [tmp_path]
    )


def test_lora_under_fsdp_in_bfloat16_follows_float32(config, tmp_path):
    common = ("model.lora.rank=4", "train.activation_checkpointing=true")
    low = Run(config, tmp_path / "low", *common, "train.sharding=fsdp", "model.dtype=bfloat16", ranks=2)
    assert low["loss"] == pytest.approx(Run(config, tmp_path / "full", *common)["loss"], abs=2e-2)


def test_ranks_without_a_pack_or_a_target_change_nothing(model, tmp_path):
    """Three packs on two ranks, two at a time: the first has no target, and the last step leaves a rank idle."""
    file = write(tmp_path / "a.parquet", input_ids=[[5], [6, 7, 8, 9], [9, 8, 7]])
    train = {"packs_per_step": 2, "epochs": 2, "lr": 3e-3}
    config = config_of(model, file, packing="none", shuffle=False, train=train)
    run = Run(config, tmp_path / "run", ranks=2)
    assert (run["epoch"], run["tokens"]) == ([1, 1, 2, 2], [5, 3, 5, 3])
    losses, norms, _ = plain_loop(model, steps_of(spec_of(config), 2, 2), run["lr"])
    assert run["loss"] == pytest.approx(losses, abs=1e-5)
    assert run["grad_norm"] == pytest.approx(norms, rel=1e-4)


def test_a_base_model_given_a_template_learns_to_stop(model, tmp_path):
    rows = [{"messages": exchange(text, "a red bird")} for text in sentences(64, longest=4)]
    train = {"max_steps": 60, "packs_per_step": 1, "lr": 1e-2}
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", rows), "phi3", seq_len=256)
    folder = packing.export(Run(config | {"train": train}, tmp_path / "run").folder, out=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(exchange("7 the cat"), add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=40)
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "a red bird<|end|>"
