"""hf:// sources, against a mock of the hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from packing.core.errors import PackingError
from packing.storage import location as storage
from tests.support import config_of, documents_of, spec_of, steps_of, write
from tests.training.ranks import Run, job_of

OLD = "a" * 40
NEW = "b" * 40
CARD = {
    "configs": [
        {"config_name": "en", "data_files": [{"split": split, "path": f"en/{split}-*"} for split in ("fit", "held")]},
        {"config_name": "fr", "data_files": "fr/*.jsonl"},
    ]
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the branches, which a test may move."""
    branches = {"main": OLD}
    for commit, word in ((OLD, "cat"), (NEW, "dog")):
        write(tmp_path / commit / "en/fit-0.parquet", text=[f"the {word}"])
        write(tmp_path / commit / "en/held-0.parquet", text=[f"a {word}"])
        (tmp_path / commit / "fr").mkdir()
        (tmp_path / commit / "fr/a.jsonl").write_text('{"text": "le chat"}\n')

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            _, repository, rest = unquote(urlsplit(self.path).path).partition("datasets/org/corpus")
            verb, revision, inside = [*rest.strip("/").split("/", 2), "", ""][:3]
            commit = branches.get(revision or "main", revision)
            root = tmp_path / commit
            if not repository or not root.exists():
                return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if not (root / inside).exists():
                return self.send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            if verb == "resolve":
                first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
                return self.send(206, (root / inside).read_bytes()[int(first) : int(last or 10**9) + 1])
            body = {"id": "org/corpus", "sha": commit, "cardData": CARD}
            if verb == "tree":
                paths = (root / inside).glob("**/*" if "recursive=true" in self.path.lower() else "*")
                body = [
                    {
                        "type": "file" if path.is_file() else "directory",
                        "path": str(path.relative_to(root)),
                        "size": path.stat().st_size,
                        "oid": "0",
                    }
                    for path in paths
                ]
            self.send(200, json.dumps(body).encode())

        def send(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        storage._connect.cache_clear()
        yield branches
        server.shutdown()


def source(**keys):
    return {"path": "hf://datasets/org/corpus", **keys}


def with_held_split(model):
    train = {"max_steps": 4, "packs_per_step": 1}
    return config_of(model, source(subset="en", split="fit"), eval=[source(subset="en", split="held")], train=train)


def test_subset_split_and_revision_choose_the_files(hub, model, tokenizer):
    def texts(**keys):
        return [tokenizer.decode(ids[:-1]) for ids, _ in documents_of(config_of(model, source(**keys)))]

    assert texts(subset="en", split="fit") == ["the cat"]
    assert texts(subset="en", split="fit", revision=NEW) == ["the dog"]
    assert texts(subset="fr") == ["le chat"]
    assert texts(path=f"hf://datasets/org/corpus@{NEW}/en/fit-*.parquet") == ["the dog"]


def test_a_run_keeps_the_commit_that_it_began_with(hub, model, tokenizer):
    spec = spec_of(config_of(model, source(subset="en", split="fit")))
    hub["main"] = NEW
    assert spec.sources[0].commit == OLD
    assert tokenizer.decode(next(steps_of(spec)).packs.ids) == "the cat</s>"


def test_resolved_yaml_names_that_commit(hub, model, tmp_path):
    job = job_of(with_held_split(model), f"run.dir={tmp_path / 'run'}")
    hub["main"] = NEW
    repeated = job_of(job.resolved_config)
    assert repeated.spec.sources[0].commit == repeated.evaluation.sources[0].commit == OLD


def test_a_resumed_run_is_evaluated_on_the_commit_that_it_began_with(hub, model, tmp_path):
    config = with_held_split(model)
    run = Run(config, tmp_path / "run", stop_at=1)
    hub["main"] = NEW
    for step, given in enumerate((run.folder / "resolved.yaml", config), start=2):
        resumed = Run(given, run.folder, stop_at=step)
        assert resumed.job.evaluation.sources[0].commit == OLD
        assert resumed.job.saved_config["data"] == run.job.saved_config["data"]

    asking = job_of(config, f"run.dir={run.folder}", f"data.eval.0.revision={NEW}")
    assert asking.evaluation.sources[0].commit == NEW


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "subsets en, fr"),
        ({"subset": "en"}, "splits fit, held"),
        ({"path": "hf://datasets/org/gone"}, "Cannot find"),
    ],
)
def test_what_is_missing_or_unclear_is_named(hub, model, keys, message):
    with pytest.raises(PackingError, match=message):
        spec_of(config_of(model, source(**keys)))
