"""`packing chat`, against plain transformers on the export."""

import os
import pty
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

import packing
from packing import PackingError
from packing.chat import terminal
from packing.chat.conversation import Conversation
from packing.chat.model import load_chat_model
from packing.cli import app
from packing.core.console import printable
from tests.formats.chats import jsonl
from tests.support import config_of
from tests.training.ranks import Run

UNRULY = "[red]é\x1b[2J"  # rich's markup, a character of two tokens, and a sequence that clears the screen
# The answer to "and" depends on what came before.
CHATS = [["the cat", "sat", "and", "slept"], ["a dog", UNRULY, "and", "ran"], ["and", "what"]]


def messages_of(texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """The folder of a LoRA run that knows `CHATS` by heart, in a template whose tokens its base lacks."""
    folder = tmp_path_factory.mktemp("chat")
    source = jsonl(folder / "chats.jsonl", [{"messages": messages_of(texts)} for texts in CHATS])
    section = {"name": str(model), "dtype": "float32", "lora": {"rank": 8, "modules_to_save": ["lm_head"]}}
    train = {"packs_per_step": 2, "epochs": 90, "lr": 1e-2, "warmup": 0}
    Run(config_of(section, source, seq_len=128, chat_template="chatml", train=train), folder / "run")
    return folder / "run"


def chat(name, *arguments, piped=""):
    """Run the command, and return its result."""
    arguments = ["chat", str(name), "model.dtype=float32", *arguments]
    result = CliRunner().invoke(app, arguments, input=piped, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def continued_by_transformers(folder, text, tokens, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(text, return_tensors="pt")
    whole = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=tokens, **options)
    return tokenizer.decode(whole[0, inputs["input_ids"].shape[1] :])


def test_a_run_its_checkpoint_its_adapter_and_its_export_answer_and_stop(run, tmp_path):
    packing.export(run, out=tmp_path / "adapter", adapter=True)
    packing.export(run, out=tmp_path / "merged")
    for name in (run, max((run / "checkpoints").glob("step-*")), tmp_path / "adapter", tmp_path / "merged"):
        assert chat(name, "--prompt", "the cat").stdout == "sat\n"


def test_piped_lines_are_the_turns_of_one_conversation_and_the_answers_stay_text(run):
    lines = "the cat\r\n\nand\n/clear\nand\n/clear\na dog\nand\n/exit\nthe cat\n"
    assert chat(run, piped=lines).stdout.splitlines() == ["sat", "slept", "what", "[red]é\\x1b[2J", "ran"]


def test_at_a_terminal_ctrl_c_stops_an_answer_a_long_message_is_refused_and_ctrl_d_ends(run, monkeypatch, capsys):
    chat_model = load_chat_model(str(run), ["model.overrides.max_position_embeddings=200"])
    conversation = Conversation(chat_model, system=None, raw=False, max_tokens=20, temperature=None)
    interrupts = [KeyboardInterrupt]

    def interrupt_once(*_):
        if interrupts:
            raise interrupts.pop()

    chat_model.model.register_forward_hook(interrupt_once)
    keyboard, line = pty.openpty()
    os.write(keyboard, b"a dog\n/clear\n" + b"x" * 300 + b"\nthe cat\n\x04")
    with open(line) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        terminal._converse(conversation, prompt=None)
    os.close(keyboard)
    assert capsys.readouterr().out.split() == ["sat"]
    assert conversation.history == messages_of(["the cat", "sat"])


def test_the_oldest_messages_are_forgotten_when_the_model_has_no_more_positions(run):
    result = chat(run, "model.overrides.max_position_embeddings=40", piped="the cat\nand\n")
    assert result.stdout.splitlines() == ["sat", "what"]
    assert "The oldest 2 messages are forgotten" in result.stderr


def test_a_model_without_a_template_continues_the_text_as_its_generation_config_says(model, tmp_path):
    greedy = continued_by_transformers(model, "the cat", 6)
    result = chat(model, "--prompt", "-", "--max-tokens", "6", piped="the cat")
    assert result.stdout == printed(greedy)
    assert "no chat template" in result.stderr and "cut short" in result.stderr

    sampling = shutil.copytree(model, tmp_path / "sampling")
    GenerationConfig(do_sample=True, top_k=5, eos_token_id=0).save_pretrained(sampling)
    options = ["--prompt", "the cat", "--max-tokens", "6"]
    torch.manual_seed(4)
    sampled = continued_by_transformers(sampling, "the cat", 6)
    assert chat(sampling, *options, "--seed", "4").stdout == printed(sampled) != printed(greedy)
    assert chat(sampling, *options, "--temperature", "0").stdout == printed(greedy)


def printed(text):
    return printable(text.rstrip("\ufffd")) + "\n"  # a random model may stop within a character


def test_what_cannot_chat_is_refused(model, tmp_path):
    with pytest.raises(PackingError, match="does not exist"):
        chat(tmp_path / "absent")
    with pytest.raises(PackingError, match="system prompt needs a chat template"):
        chat(model, "--system", "Be brief.")
    reward = shutil.copytree(model, tmp_path / "reward")
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(reward)
    with pytest.raises(PackingError, match="is a reward model"):
        chat(reward)
