"""Corpora made from the public data. Each function writes one under `scratch`, and returns its path.

In the large ones no document repeats, but their parts do, which flatters a tokenizer's cache of words. So the public
data is also measured as it is.
"""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import DATA, read_json_lines

TEXT = DATA / "text"
_SHORT_DOCUMENTS_PER_FILE = 35_000


def paragraphs_shorter_than(characters):
    texts = pq.read_table(TEXT)["text"].to_pylist()
    return [paragraph for text in texts for paragraph in text.split("\n\n") if len(paragraph) < characters]


def large_text(scratch, files):
    """Write files of about 32 MB, in documents of twenty paragraphs."""
    tables = _text_tables(files, rows=7000, paragraphs_per_row=20, longest_paragraph=4000)
    return _write_once(scratch / f"text-{files}", tables, row_groups=4)


def short_documents(scratch, count):
    """Write documents of four paragraphs."""
    files = count // _SHORT_DOCUMENTS_PER_FILE
    tables = _text_tables(files, rows=_SHORT_DOCUMENTS_PER_FILE, paragraphs_per_row=4, longest_paragraph=2000)
    return _write_once(scratch / f"short-{count}", tables, row_groups=4)


def gsm8k(scratch, rows=None):
    """Write GSM8K's first `rows` problems as chats. By default, all of them."""
    problems = _read_problems()[:rows]
    questions = [problem["question"] for problem in problems]
    answers = [problem["answer"] for problem in problems]
    return _write_once(scratch / f"gsm8k-{rows or 'all'}", [_chat_table(questions, answers)], row_groups=1)


def large_chats(scratch, files):
    """Write GSM8K once for each file. In each, the questions are paired with other answers."""
    problems = _read_problems()
    questions = [problem["question"] for problem in problems]
    answers = [problem["answer"] for problem in problems]
    tables = (_chat_table(questions, answers[shift:] + answers[:shift]) for shift in range(files))
    return _write_once(scratch / f"chats-{files}", tables, row_groups=1)


def gsm8k_pairs(scratch, count, shots, same_shots=False):
    """Write preference pairs whose rejected answer is another question's.

    Each prompt begins with `shots` solved problems, which no other prompt has, unless all have the `same_shots`.
    """
    problems = _read_problems()
    problems_per_pair = shots + 2
    file = scratch / f"pairs-{count}-{shots}-{same_shots}.jsonl"
    with file.open("w") as lines:
        for start in range(0, count * problems_per_pair, problems_per_pair):
            *solved, asked, other = problems[start : start + problems_per_pair]
            prompt = []
            for problem in problems[:shots] if same_shots else solved:
                prompt += [_user(problem["question"]), _assistant(problem["answer"])]
            prompt.append(_user(asked["question"]))
            row = {"prompt": prompt, "chosen": [_assistant(asked["answer"])], "rejected": [_assistant(other["answer"])]}
            print(json.dumps(row), file=lines)
    return file


def _write_once(folder, tables, row_groups):
    """Write each table as a parquet file, unless an earlier case has made the folder."""
    if not folder.exists():
        folder.mkdir()
        for number, table in enumerate(tables):
            pq.write_table(table, folder / f"{number:04}.parquet", row_group_size=math.ceil(len(table) / row_groups))
    return folder


def _text_tables(files, rows, paragraphs_per_row, longest_paragraph):
    """Yield a table for each file. A document is its own number, followed by paragraphs drawn at random."""
    paragraphs = np.array(paragraphs_shorter_than(longest_paragraph), object)
    rng = np.random.default_rng(0)
    for file in range(files):
        drawn = rng.choice(paragraphs, (rows, paragraphs_per_row))
        texts = ["\n\n".join([str(number), *row]) for number, row in enumerate(drawn, start=file * rows)]
        yield pa.table({"text": texts})


def _read_problems():
    return read_json_lines(DATA / "sft/gsm8k_train.jsonl")


def _chat_table(questions, answers):
    """Make chats of a prompt and a completion: the one form in which TRL finds the targets on a stock template."""
    rows = [
        {"prompt": [_user(question)], "completion": [_assistant(answer)]}
        for question, answer in zip(questions, answers, strict=True)
    ]
    return pa.Table.from_pylist(rows)


def _user(text):
    return {"role": "user", "content": text}


def _assistant(text):
    return {"role": "assistant", "content": text}
