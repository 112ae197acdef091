"""The peak memory of every process of `packing pack`, as the corpus grows thirtyfold."""

import subprocess
import tempfile
import time
from contextlib import suppress

import psutil

from benchmarks import corpora
from benchmarks.common import MODEL, ROOT, alternate, command


def held_by(process):
    """Proportional set sizes, which count a shared page once. Ray's object store is among them."""
    total = 0
    with suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def memory(runs, scratch):
    def measure(documents):
        sources = [corpora.short_documents(scratch, documents)]
        words = command("pack", {"model": {"name": MODEL}, "data": {"sources": sources, "actors": 2}}, scratch)
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            began, peak = time.perf_counter(), 0
            process = psutil.Popen([*words, "--out", out], cwd=ROOT, stderr=subprocess.DEVNULL)
            while process.poll() is None:
                peak = max(peak, held_by(process))
                time.sleep(0.5)
            assert process.returncode == 0, f"{words} failed"
            return {"peak_mb": peak / 1e6, "seconds": time.perf_counter() - began}

    return alternate(
        {f"{count:,} documents": lambda count=count: measure(count) for count in (350_000, 3_500_000, 10_500_000)}, runs
    )
