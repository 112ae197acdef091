import os
import shutil
from unittest import mock

import pytest
from transformers import AutoTokenizer

# A chat template with no special token of its own, so that the tiny model's vocabulary will do.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="session")
def chat_model(model, tmp_path_factory):
    """The folder of the tiny Llama, with a chat template."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("chat") / "model")
    AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working directory of a guide's reader. The variables that the `packing` command sets end with the test."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield tmp_path
