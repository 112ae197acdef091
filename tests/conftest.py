import contextlib
import functools
import os
import pkgutil
import re
import runpy
import shutil
import tempfile

import pytest
import torch
import transformers
from hypothesis import settings
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.engine.steps import one_rank, without_cpp
from tests.model.tiny import tiny_model
from tests.pictures import save_vlm
from tests.support import NO_SHARED_DATA, ROOT, sentences, write

pytest_plugins = ["tests.runtime.fixtures"]

# The files that use Ray go first, so that it can then stop. Long files precede short ones, or a core would
# idle at the end.
OWN_RAY_FILES = ("test_faults", "test_jobs", "test_embedded", "test_notebooks")
LONGEST_FILES = (
    *OWN_RAY_FILES,
    "test_batches",
    "test_train",
    "test_storage",
    "test_pack",
    "test_on_ray",
    "test_tuning",
    "test_images",
    "test_compiled_runs",
    "test_tracer",
    "test_plan",
    "test_families",
    "test_search",
    "test_adapters",
    "test_vision",
    "test_compiled",
    "test_mirror",
    "test_layouts",
    "test_benchmarks",
)
# What transformers 5.17 lacks, isolates in a slower way, or does with more waits. docs/install.md lists these limits.
NOT_ON_OLDEST = (
    r"expert.parallel|split_experts|mixture-|Qwen4|alone\[(Falcon|GLM-5|DeepSeek V4)\]|scans\[Jamba|takes_boundaries"
    r"|gpu_once\[.*(moe|mixtral|gpt_oss)|test_(images|vision)\.py|vision_recipe"
    r"|micro_batches_of_images|needs stacked experts|ShardPlacementResult"
    r"|experts_that_cannot_be_split|experts_get_no_token"
    r"|image_may_be_a_picture|rows_with_images_are_scored|image_is_part_of_the_prompt|teacher_sees_the_images"
    r"|end_token_that_the_base_cannot_tell"
    r"|up_to_date\[commands"  # the oldest typer loses the help of arguments
)
# A chat template with no special token of its own, so that the tiny model's vocabulary will do.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for each other would spin on the other worker's core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
SITE = ROOT / "tests/site"
runpy.run_path(str(SITE / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SITE)]))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)  # tests never touch a cluster that they did not start


@pytest.fixture(scope="session", autouse=True)
def _converted_files_stay_with_the_tests(tmp_path_factory):
    tempfile.tempdir = str(tmp_path_factory.mktemp("temp"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama with a byte-level tokenizer whose pad token is its EOS, id 0."""
    folder = tmp_path_factory.mktemp("model")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(200), trainer)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", bos_token="<s>"
    ).save_pretrained(folder)
    tiny_model("llama", vocab_size=320, eos_token_id=0, pad_token_id=None, initializer_range=0.05).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="session")
def chat_model(model, tmp_path_factory):
    """The folder of the tiny Llama, with a chat template."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("chat") / "model")
    AutoTokenizer.from_pretrained(model, chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def vlm(model, tmp_path_factory):
    """From a family's name to the folder of a tiny vision-language model, with its processor."""
    return functools.cache(lambda family: save_vlm(family, model, tmp_path_factory.mktemp("vlm")))


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "corpus"
    for i in range(3):
        write(folder / f"{i}.parquet", group=16, text=sentences(100, seed=i, longest=70))
    return folder


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A process group of one, in the test's own process."""
    without_cpp(monkeypatch.setattr)
    with one_rank(tmp_path, monkeypatch):
        yield


@pytest.fixture
def forked_planner(monkeypatch):
    """Make `packing.plan` trace in a fork of the ranks' server. Its own process would import torch for each plan."""
    from tests.training.ranks import in_fork  # not at the top: it must see the variables that are set there

    def call(function, *arguments):
        return in_fork(lambda: pkgutil.resolve_name(function)(*arguments))

    monkeypatch.setattr("packing.api.plan.planner", lambda: contextlib.nullcontext(call))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    oldest = Version(transformers.__version__) < Version("5.18")
    for item in items:
        if oldest and re.search(NOT_ON_OLDEST, item.nodeid):
            item.add_marker(pytest.mark.skip("it needs a newer transformers"))
        if "cluster" in item.fixturenames:
            item.add_marker("slow")
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    files_on_ray = {item.path for item in items if "cluster" in item.fixturenames}

    def place_of(item):
        uses_ray = item.path in files_on_ray or item.path.stem in OWN_RAY_FILES
        return not uses_ray, places.get(item.path.stem, len(places))

    items.sort(key=place_of)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _no_skip_in_ci((yield), excused=item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_in_ci((yield), excused=False)


def _no_skip_in_ci(report, excused):
    """In CI, turn a skip into a failure, so that a missing package or download cannot pass unnoticed."""
    if not report.skipped or excused or not os.environ.get("CI"):
        return report
    _file, _line, reason = report.longrepr
    if not reason.endswith(NO_SHARED_DATA):
        report.outcome = "failed"
        report.longrepr = f"CI may skip only tests that need a GPU or the public datasets. {reason}"
    return report
