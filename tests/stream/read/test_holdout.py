"""All copies of a row are on one side of the hold-out, however each is stored."""

import json

import pandas as pd
import pytest

from packing.api.load_config import load_config
from packing.stream.read.blocks import read_chunks
from packing.stream.read.opening import open_sources
from tests.support import config_of, sentences

TEXTS = [f"{text} é" for text in sentences(50)]


def trained_rows(path, **keys):
    (source,) = open_sources(load_config(config_of("model", {"path": str(path), **keys}, holdout=0.5)).data)
    chunks = read_chunks(source, index=0, file=0, group=0, chunk_bytes=500)
    return [row for chunk in chunks for row in chunk.rows.numbers[chunk.kept].tolist()]


def save(path, rows, **options):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, **options) + "\n" for row in rows))
    elif path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path)
    else:
        pd.DataFrame(rows).to_parquet(path)
    return path


def chat(text, **keys):
    return [{"role": "user", "content": "why?", **keys}, {"role": "assistant", "content": text, **keys}]


def call(text, dump, **keys):
    function = {"name": "f", "arguments": dump({"text": text, "times": 2})}
    return [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [{"function": function, **keys}]}]


# The ways to write one example. Each takes a text and a number that says nothing about it.
SPELLINGS = {
    "text": [
        lambda text, n: {"text": text},
        lambda text, n: {"id": n, "weight": n / 7, "url": f"a/{n}", "Text": text},
    ],
    "chat": [
        lambda text, n: {"messages": chat(text)},
        lambda text, n: {"id": n, "messages": chat(text, id=f"m{n}", time=n, weight=n % 2)},
        lambda text, n: {"messages": json.dumps(chat(text), indent=n % 3)},
        lambda text, n: {"conversations": [{"from": "human", "value": "why?"}, {"from": "gpt", "value": text}]},
        lambda text, n: {"instruction": "why?", "input": None if n % 2 else "", "output": text},
    ],
    "call": [
        lambda text, n: {"messages": call(text, dict)},
        lambda text, n: {"messages": call(text, json.dumps, id=f"call_{n}", type="function")},
    ],
    "ids": [
        lambda text, n: {"input_ids": list(text.encode())},
        lambda text, n: {"input_ids": list(text.encode()), "labels": [-100, *text.encode()[1:]], "id": n},
    ],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_a_row_is_on_the_same_side_in_any_file_and_spelling(tmp_path, kind):
    sides = []
    for number, spell in enumerate(SPELLINGS[kind]):
        rows = [spell(text, n) for n, text in enumerate(TEXTS)]
        sides += [trained_rows(save(tmp_path / f"{number}.{ending}", rows)) for ending in ("jsonl", "csv", "parquet")]
        dense = save(tmp_path / "dense.jsonl", rows, sort_keys=True, separators=",:", ensure_ascii=False)
        sides.append(trained_rows(dense))
    assert 12 < len(sides[0]) < 38
    assert sides == [sides[0]] * len(sides)


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_mapped_columns_and_row_functions_count_by_what_they_give(tmp_path, ending):
    expected = trained_rows(save(tmp_path / "plain.parquet", [{"text": text} for text in TEXTS]))
    rows = [{"body": text, "page": f"{n}|{text}", "text": str(n), "weight": n} for n, text in enumerate(TEXTS)]
    file = save(tmp_path / f"a.{ending}", rows)
    assert trained_rows(file, columns={"text": "body"}, ignore_columns=["weight"]) == expected
    assert trained_rows(file, transform=lambda row: {"text": row["page"].partition("|")[2]}) == expected
