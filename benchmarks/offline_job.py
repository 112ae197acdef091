"""python -m benchmarks.offline_job wheels | run [--toy] [key=value ...]

The whole Ray job, on a GPU host that has torch and transformers but no Ray, no models and no network.

wheels  On any machine with a network: download what that host lacks into build/wheels. Copy that with the checkout.
run     On the host: install those wheels into a temporary folder, make a model of SmolLM2-135M's shape with random
        weights, and run `packing train jobs/demo.yaml` on it twice, the second time as a resume.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "build" / "wheels"
# Beyond what an image for machine learning usually has: numpy, pandas, pyarrow, rich, matplotlib and their kin.
WITH_DEPENDENCIES = ("pydantic>=2.14,<3", "jsonschema")
ALONE = ("ray", "fastokens>=0.3.5,<0.4", "zstandard", "tensorboardX", "typer>=0.29")
UNUSED_PARTS_OF_RAY = ("ray/jars/", "ray/rllib/", "ray/serve/", "ray/llm/", "ray/dashboard/client/")
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 27, 28)))


def download_wheels(python_version):
    """Fill build/wheels with what a GPU host lacks."""
    shutil.rmtree(WHEELS, ignore_errors=True)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={WHEELS}"]
    download += [f"--python-version={python_version}", *(f"--platform={name}" for name in PLATFORMS)]
    download += [f"--constraint={ROOT / 'jobs/constraints.txt'}"]
    subprocess.run([*download, *WITH_DEPENDENCIES], check=True)
    subprocess.run([*download, "--no-deps", *ALONE], check=True)
    drop_from_wheel(next(WHEELS.glob("ray-*.whl")), UNUSED_PARTS_OF_RAY)
    drop_from_wheel(next(WHEELS.glob("zstandard-*.whl")), "zstandard/_cffi")  # a second copy of the library, for PyPy
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS} has {size / 2**20:.1f} MiB of wheels for Python {python_version}.")


def drop_from_wheel(wheel, prefixes):
    """Rewrite a wheel without the files whose names begin in one of these ways."""
    smaller = wheel.with_suffix(".tmp")
    with zipfile.ZipFile(wheel) as before, zipfile.ZipFile(smaller, "w") as after:
        for member in before.infolist():
            if not member.filename.startswith(prefixes):
                after.writestr(member, before.read(member), zipfile.ZIP_DEFLATED, compresslevel=9)
    smaller.replace(wheel)


def install_wheels(folder):
    """Install the wheels into `folder`, and return the environment in which Python finds them and this project."""
    wheels = sorted(WHEELS.glob("*.whl"))
    if not wheels:
        sys.exit(f"{WHEELS} has no wheels. Run `make wheels-gpu` on a machine with a network, and copy them here.")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*install, f"--target={folder}", *wheels], check=True)
    paths = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}


def save_random_model(folder, text_file, toy):
    """Save a model with random weights, and a tokenizer that is trained on the text."""
    import pyarrow.parquet as pq
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from benchmarks.shapes import TOY, shape

    sizes = TOY | {"vocab_size": 1024} if toy else {}
    config = shape("SmolLM2-135M", **sizes, bos_token_id=0, eos_token_id=0)
    tokenizer = ByteLevelBPETokenizer()
    texts = pq.read_table(text_file)["text"].to_pylist()
    tokenizer.train_from_iterator(texts, config.vocab_size, special_tokens=["</s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


def run_job(overrides, toy, out):
    """Train, resume, and copy the metrics and logs to `out`."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        env = install_wheels(scratch / "site")
        text_file = scratch / "python.parquet"
        subprocess.run([sys.executable, ROOT / "jobs/demo_data.py", text_file], check=True)
        save_random_model(scratch / "base", text_file, toy)

        train = [sys.executable, "-m", "packing", "train", ROOT / "jobs/demo.yaml", f"model.name={scratch / 'base'}"]
        train += [f"data.sources=[{text_file}]", f"run.dir={scratch / 'run'}", "run.max_failures=0"]
        train += ["train.use_gpu=true", "train.lr=1e-3", "train.schedule=constant", "train.warmup=0"]
        if not toy:
            train += ["data.seq_len=2048", "train.packs_per_step=16"]
        step_limits = (3, 6) if toy else (20, 40)
        try:
            for steps in step_limits:
                subprocess.run([*train, f"train.max_steps={steps}", *overrides], env=env, check=True)
        finally:
            out.mkdir(parents=True, exist_ok=True)
            for file in [*scratch.glob("run/metrics.jsonl"), *scratch.glob("run/logs/*.log")]:
                shutil.copy(file, out)
        exported = [file.name for file in scratch.glob("run/model/*.safetensors")]
    report(out, exported)


def report(out, exported):
    """Print the job's speed and losses. Exit with an error unless it learned and exported its weights."""
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(line["tokens_per_s"] for line in lines)
    first_loss = lines[0]["loss"]
    last_loss = lines[-1]["loss"]
    print(
        f"{len(lines)} steps at a median of {speed:,.0f} tokens/s. "
        f"The loss fell from {first_loss:.3f} to {last_loss:.3f}. "
        f"The export has {', '.join(exported)}. The metrics are in {out}."
    )
    learned = last_loss < first_loss  # false for a NaN too
    if not (exported and learned):
        sys.exit("The job did not learn, or exported nothing.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["wheels", "run"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--python-version", default="3.12", help="the GPU host's, for `wheels`")
    parser.add_argument("--toy", action="store_true", help="a tiny model and a few steps, for the stand-in GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/offline-job"), help="for the metrics and any log")
    options = parser.parse_intermixed_args()
    if options.command == "wheels":
        download_wheels(options.python_version)
    else:
        run_job(options.overrides, options.toy, options.out)


if __name__ == "__main__":
    main()
