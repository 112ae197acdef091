"""The peak memory of all processes of `packing pack`, as the corpus grows thirtyfold.

It sums proportional set sizes, the object store included, twice a second. fastokens' cache of words grows by about
100 MB in each actor, and levels off near 1.5M distinct words.
"""

import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial

import psutil

from benchmarks import corpora
from benchmarks.common import MODEL, ROOT, packing_command, take_turns

DOCUMENT_COUNTS = (350_000, 3_500_000, 10_500_000)


def memory_of_process_tree(root):
    """Return the bytes that a process and its descendants hold, Ray's object store included.

    It sums proportional set sizes, which count a shared page once.
    """
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):  # it may have ended meanwhile
                total += process.memory_full_info().pss
    return total


def _measure_pack(scratch, documents):
    corpus = corpora.short_documents(scratch, documents)
    command = packing_command("pack", {"model": {"name": MODEL}, "data": {"sources": [corpus], "actors": 2}}, scratch)
    peak = 0
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        began = time.perf_counter()
        process = psutil.Popen([*command, "--out", out], cwd=ROOT, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory_of_process_tree(process))
            time.sleep(0.5)
        assert process.returncode == 0, f"{command} failed"
        return {"peak_mb": peak / 1e6, "seconds": time.perf_counter() - began}


def memory(runs, scratch):
    contenders = {f"{count:,} documents": partial(_measure_pack, scratch, count) for count in DOCUMENT_COUNTS}
    return take_turns(contenders, runs)
