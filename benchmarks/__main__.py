"""python -m benchmarks [CASE ...] [--runs N] [--out FILE]"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import balance, faults, prepare, quality
from benchmarks.common import machine

CASES = {
    "text": prepare.text,
    "balance": balance.balance,
    "quality": quality.quality,
    "seek": faults.seek,
    "soak": faults.soak,
}


def main():
    parser = argparse.ArgumentParser(description="Run benchmarks, each beside its peer.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")

    results = {"machine": machine()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for case in options.cases or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            results[case] = CASES[case](options.runs, Path(scratch))
        for contender, figures in results[case].items():
            for name, each in figures.items():
                print(
                    f"  {contender:24} {name:20} {each['median']:12.5g}  ({each['min']:.5g} to {each['max']:.5g})",
                    flush=True,
                )
        options.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
