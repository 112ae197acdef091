import sys

import pytest

from packing.core.errors import PackingError
from packing.core.user_code import load_row_function
from tests.support import config_of, documents_of, epoch_of, write

MODULE = """
LEAST = {least}

def keep(row):
    return row["score"] >= LEAST

def rewrite(row):
    return {{"text": row["text"].upper()}} if keep(row) else None
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file = write(tmp_path / "a.parquet", text=["a b", "c d", "e f"], score=[1, 2, 3])

    def with_function(function, least=2):
        (tmp_path / "mine.py").write_text(MODULE.format(least=least))
        sys.modules.pop("mine", None)
        return {"path": file, "transform": function}

    yield with_function
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(("function", "texts"), [("mine:rewrite", ["C D", "E F"]), ("mine.keep", ["c d", "e f"])])
def test_a_function_maps_or_filters_rows(model, tokenizer, source, function, texts):
    config = config_of(model, source(function))
    assert [tokenizer.decode(ids[:-1]) for ids, _ in documents_of(config)] == texts
    _, counts = epoch_of(config)
    assert (counts.rows, counts.filtered_rows, counts.skipped_rows, counts.dropped_rows) == (3, 1, 0, 0)


def test_it_runs_where_its_module_is_missing(source, tmp_path):
    function = load_row_function(source("mine:rewrite")["transform"])
    (tmp_path / "mine.py").unlink()
    del sys.modules["mine"]
    assert function({"text": "a", "score": 9}) == [{"text": "A"}]


def test_a_change_in_what_it_refers_to_misses_the_cache(model, source, tmp_path):
    runs = [epoch_of(config_of(model, source("mine:rewrite", least), cache_dir="cache"))[1] for least in (2, 2, 3)]
    assert [(counts.cache_hits, counts.filtered_rows) for counts in runs] == [(0, 1), (3, 1), (0, 2)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("mine:gone", "Cannot import"),
        (lambda row: 1 / (row["score"] - 2) > -9, "a.parquet, row 1: <lambda> raised ZeroDivisionError"),
        (lambda row: "text", "should return a dict"),
        (lambda row: None, "yields nothing"),
    ],
)
def test_a_bad_function_is_named(model, source, function, message):
    with pytest.raises(PackingError, match=message):
        epoch_of(config_of(model, source(function)))


VARIED = """
import math, pathlib, re
PATTERN, PLACE, WORDS = re.compile("a+"), pathlib.Path("/a/b"), {"x", "y"}
class Longer:
    least = 3
    def __call__(self, row):
        return {key: value for key, value in row.items() if len(value) > self.least}
def clean(row, width=2, *, more=(1, "é")):
    words = [word for word in row["text"].split() if word not in WORDS]
    return Longer()({"text": PATTERN.sub("", f"{math.sqrt(width):>{width}} {words!r} {PLACE}")})
first, second = (lambda row: row["a"]), (lambda row: row["b"])
"""


def digest_of(tmp_path, text, name="clean", edit=None):
    file = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
    file.write_text(text, "utf-8")
    names = {"__name__": "__main__"}
    exec(compile(text, file, "exec"), names)
    file.write_text(edit or text, "utf-8")
    return load_row_function(names[name]).digest


def test_a_digest_is_the_same_in_every_python_and_follows_the_code_alone(tmp_path):
    digest = digest_of(tmp_path, VARIED)
    assert digest == "7053a527196113c10995a7b02e0705041bdba27068a8fe144758e7bcaa27efc1"
    assert digest_of(tmp_path, "# a remark\n" + VARIED.replace("row, width=2", "row,\n width = 2")) == digest
    for old, new in [
        ("not in", "in"),
        ("a+", "a*"),
        ("least = 3", "least = 4"),
        ('"y"', '"z"'),
        ("width=2", "width=3"),
    ]:
        assert digest_of(tmp_path, VARIED.replace(old, new)) != digest
    assert digest_of(tmp_path, VARIED, "first") != digest_of(tmp_path, VARIED, "second")


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_old_code(tmp_path):
    edited = VARIED.replace("not in", "in")
    assert digest_of(tmp_path, VARIED, edit=edited) != digest_of(tmp_path, edited)
