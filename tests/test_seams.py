"""A new row format, objective and callback: each is one class, and one entry in a table."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.core.tokens import Documents
from packing.formats import FORMATS
from packing.formats.base import RowFormat
from packing.objectives import OBJECTIVES
from packing.objectives.base import Objective
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import assign_to_ranks
from packing.stream.pack.output import packs_table
from packing.training.callbacks.builtin import WorkerCallback
from packing.training.loop import CALLBACKS
from tests.formats.chats import jsonl
from tests.support import config_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.reference import summed_losses


class Duel(RowFormat):
    """Two texts as one example, with a column for its tokens and one for the row."""

    name, required, segmented = "duel", ("better", "worse", "margin"), True

    def documents(self, rows, encoder):
        duels = rows.map(dict)
        ids, lengths = encoder.text.encode([row[part] for row in duels for part in ("better", "worse")])
        marks = np.zeros(len(ids), bool)
        marks[lengths.cumsum() - 1] = True
        by_token = {"marks": marks, "sign": np.repeat(np.tile(np.int8([1, -1]), len(duels)), lengths)}
        by_row = {"margin": np.float32([row["margin"] for row in duels])}
        return Documents(ids, lengths.reshape(-1, 2).sum(1), by_token, by_row)


class Ranking(Objective):
    """Not a weighted sum: a token's gradient depends on its whole example."""

    metrics = ("wins",)

    def loss(self, log_probs, targets, step):
        zeros = log_probs.new_zeros(targets.num_examples)
        leads = zeros.index_add(0, targets.example, log_probs * targets.columns["sign"])
        margins = zeros.index_put((targets.example,), targets.columns["margin"])
        return -F.logsigmoid(0.1 * leads - margins).sum() / step.examples, {"wins": (leads > 0).sum() / step.examples}


def add_objective():
    OBJECTIVES["ranking"] = Ranking


class Watcher(WorkerCallback):
    """It notes every event, adds a metric, and stops the run from the last rank alone."""

    def note(self, *event):
        with open(f"{self.state.job.folder}/events-{dist.get_rank()}", "a") as file:
            print(*event, file=file)

    def on_evaluate(self, metrics):
        self.note("evaluate", metrics["step"])
        self.state.stop = metrics["step"] == 4 and dist.get_rank() == 1

    def on_step(self, metrics):
        self.note("step", metrics["step"])
        metrics["twice"] = 2 * metrics["loss"]

    def on_save(self, checkpoint):
        self.note("save", checkpoint.step)

    def on_end(self):
        self.note("end")


def add_callback():
    CALLBACKS.append(Watcher)


@pytest.fixture
def duels(model, tmp_path, monkeypatch):
    monkeypatch.setattr("packing.formats.FORMATS", [*FORMATS, Duel()])
    texts = zip(sentences(60, 1, 7), sentences(60, 2, 7), strict=True)
    rows = [{"better": a, "worse": b, "margin": i / 64} for i, (a, b) in enumerate(texts)]
    return rows, config_of(model, jsonl(tmp_path / "duels.jsonl", rows), block_bytes=900)


@pytest.mark.parametrize("packer", ["best_fit", "in_order", "wrap", "none"])
def test_a_new_formats_examples_stay_whole_and_keep_their_columns(duels, corpus, tokenizer, tmp_path, packer):
    rows, config = duels
    config["data"] |= {"packing": packer, "cache_dir": str(tmp_path / "cache")}
    config["data"]["sources"].append(str(corpus / "0.parquet"))  # whose rows have no such columns
    (cold, _), (warm, counts) = epoch_of(config), epoch_of(config)
    assert counts.cache_hits == 160 and warm.digest() == cold.digest()

    spec, seen = spec_of(config), []
    for sent in assign_to_ranks(list(steps_of(spec)), 2, Cost(1, 1)):
        for packs in (packs for step in sent for packs in step.micro_batches):
            (pack,) = packs_table(packs, spec.sources).to_pylist()
            duel = [i for i, source in enumerate(pack["sources"]) if source == "duels"]
            for i in duel[::2]:
                row, (start, middle, stop) = rows[pack["rows"][i]], packs.offsets[i : i + 3]
                assert [tokenizer.decode(ids) for _, ids, _ in segments_of(packs)[i : i + 2]] == [
                    row["better"],
                    row["worse"],
                ]
                assert pack["sign"][start:stop] == [1] * (middle - start) + [-1] * (stop - middle)
                assert pack["margin"][i : i + 2] == [row["margin"]] * 2 and pack["continues"][i : i + 2] == [
                    False,
                    True,
                ]
                assert pack["labels"][start] == pack["labels"][middle] == -100
                seen.append(pack["rows"][i])
    assert sorted(seen) == list(range(60))


def test_an_example_is_never_cut(duels):
    config = duels[1]
    config["data"]["seq_len"] = 12
    with pytest.raises(PackingError, match=r"duels.jsonl, row \d+: .* data.overlong=drop"):
        epoch_of(config)
    config["data"]["overlong"] = "drop"
    packs, counts = epoch_of(config)
    assert 0 < counts.dropped_rows < 60 and len(packs.lengths) == 2 * (60 - counts.dropped_rows)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, []), (4, ["train.sharding=fsdp", "train.sequence_parallel=2"])], ids=["alone", "2x2"]
)
def test_a_new_objective_has_the_loss_and_gradient_of_its_examples_alone(duels, model, tmp_path, ranks, settings):
    rows, config = duels
    config["train"] = {"objective": "ranking", "packs_per_step": 3, "max_steps": 1}
    run = Run(config, tmp_path / "run", *settings, ranks=ranks, before=add_objective)

    reference, packs = AutoModelForCausalLM.from_pretrained(model), next(steps_of(spec_of(config), 3)).packs
    better, worse = torch.stack([loss for loss, _ in summed_losses(reference, packs)]).view(-1, 2).T
    margins = torch.tensor([rows[row]["margin"] for row in packs.origins["row"][::2]])
    loss = -F.logsigmoid(0.1 * (worse - better) - margins).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    assert run["loss"] + run["grad_norm"] == pytest.approx([loss.item(), norm.item()], rel=1e-5)
    assert run["wins"] == pytest.approx([(worse > better).float().mean().item()]) and 0 < run["wins"][0] < 1


def test_a_new_callback_sees_every_event_adds_a_metric_and_stops_all_ranks(model, corpus, tmp_path):
    train = {"packs_per_step": 2, "max_steps": 9, "eval_every": 2, "eval_steps": 1}
    run = Run(config_of(model, corpus, holdout=0.1, train=train), tmp_path, ranks=2, before=add_callback)
    expected = ["step 1", "evaluate 2", "step 2", "step 3", "evaluate 4", "step 4", "save 4", "end"]
    assert [(tmp_path / f"events-{rank}").read_text().splitlines() for rank in (0, 1)] == [expected] * 2
    assert run["twice"] == [2 * loss for loss in run["loss"]] and run.kept() == ["step-00000004"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.objective=kto", "train.objective should be one of sft"),
        ("data.sources.0.format=csv", "should be auto or one of text"),
    ],
)
def test_a_name_that_no_table_has_is_refused(model, corpus, tmp_path, override, message):
    with pytest.raises(PackingError, match=message):
        packing.train(config_of(model, corpus, run={"dir": str(tmp_path)}), override)
