"""`export --push`, against a mock of the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.exporting.private_paths import shorten_paths
from tests.support import config_of
from tests.training.ranks import Run


@pytest.fixture
def hub(monkeypatch):
    """By name: whether it is private, and its files."""
    repositories = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = urlsplit(self.path).path
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            name = "/".join(path.split("/")[3:5])
            address = f"http://127.0.0.1:{self.server.server_port}"
            if self.headers.get("Authorization") != "Bearer hf_made_up":
                return self.send(401, {"error": "Invalid credentials"})
            if path.endswith("repos/create"):
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                repositories.setdefault(name, (asked.get("private", asked.get("visibility") == "private"), {}))
                return self.send(200, {"url": f"{address}/{name}"})
            if path.endswith("validate-yaml"):
                return self.send(200, {})
            private, files = repositories[name]
            if "/preupload/" in path:
                modes = [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
                return self.send(200, {"files": modes})
            if "/commit/" in path:
                for line in map(json.loads, body.splitlines()[1:]):
                    change = line["value"]
                    files.pop(change["path"], None)
                    if line["key"] == "file":
                        files[change["path"]] = base64.b64decode(change["content"])
                return self.send(200, {"commitUrl": f"{address}/{name}/commit/1", "commitOid": "1"})
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            self.send(200, tree if "/tree/" in path else {"id": name, "private": private})

        def send(self, status, value):
            self.send_response(status)
            self.send_header("Content-Length", len(body := json.dumps(value).encode()))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        yield repositories
        server.shutdown()


def assert_no_paths(files, folder):
    assert len(files) > 3
    assert [name for name, data in files.items() if str(folder).encode() in data] == []


def test_a_model_is_pushed_in_private_with_a_card(model, corpus, tmp_path, hub, monkeypatch):
    config = config_of(model, {"path": str(corpus), "name": "a|<b>```"}, train={"max_steps": 2, "lr": 0.0123})
    run = Run(config, tmp_path / "run", "model.lora.rank=2")
    assert packing.export(run.folder, push="me/tuned") == "me/tuned"
    private, files = hub["me/tuned"]
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert private and AutoModelForCausalLM.from_pretrained(tmp_path)
    card = files["README.md"].decode()
    assert f"{run['consumed_tokens'][-1]:,} tokens" in card and r"| a\|\<b\>\`\`\` | 300 |" in card
    assert "````yaml" in card and "lr: 0.0123" in card and "pipeline_tag: text-generation" in card
    assert_no_paths(files, tmp_path.parent)

    packing.export(run.folder, push="me/tuned", adapter=True, out=tmp_path / "out")
    assert "adapter_config.json" in files and not {"model.safetensors", "config.json"} & set(files)
    assert_no_paths(files, tmp_path.parent)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == str(model)
    packing.export(run.folder, push="me/open", public=True)
    assert not hub["me/open"][0]
    with pytest.raises(PackingError, match="me/open exists, and is public"):
        packing.export(run.folder, push="me/open")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(PackingError, match=r"Cannot push to me/other: .*401"):
        packing.export(run.folder, push="me/other")


def test_the_cards_config_has_no_path_under_any_key():
    snapshot = f"/home/ann/.cache/huggingface/hub/models--owner--some-model/snapshots/{'a' * 40}"
    config = {
        "model": {"name": snapshot, "tokenizer": "owner/other", "add_tokens": ["/think"]},
        "data": {"sources": [{"path": "hf://datasets/a/b", "image_root": "s3://secret/pictures/"}]},
        "train": {"an_option_of_my_objective": ["/home/ann/scores.json", "~/more.json"]},
        "run": {"dir": "clients/acme/run"},
    }
    assert shorten_paths(config) == {
        "model": {"name": "owner/some-model", "tokenizer": "owner/other", "add_tokens": ["/think"]},
        "data": {"sources": [{"path": "hf://datasets/a/b", "image_root": "pictures"}]},
        "train": {"an_option_of_my_objective": ["scores.json", "more.json"]},
        "run": {"dir": "run"},
    }


@pytest.mark.parametrize(
    ("name", "task"),
    [("vision", "image-text-to-text"), ("vision_llama4", "text-generation")],  # that run kept only the text model
)
def test_the_card_says_whether_the_model_takes_images(hub, name, task):
    packing.export(Path(__file__).parents[1] / "fixtures/released" / name, push="me/sees")
    assert f"pipeline_tag: {task}" in hub["me/sees"][1]["README.md"].decode()
