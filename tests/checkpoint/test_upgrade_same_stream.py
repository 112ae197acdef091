"""What commit 239e330 stored with today's stream. All of it but pairs goes on with the very same batches."""

import json
from collections import Counter
from itertools import islice

import pyarrow.parquet as pq
import pytest

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.checkpoint.upgrade import OTHER_ORDER, PAIRS_PACKED_ANEW, UNCHECKED_ROW_FUNCTION, read_record
from packing.storage.location import Location
from tests.checkpoint.stored import enter_copy, expected_of, told
from tests.support import segments_of, sentences, steps_of, write
from tests.training.ranks import Run, job_of

EXPECTED = expected_of("upgraded")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    return enter_copy("upgraded", tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["text", "text_branch", "chats", "lora", "row_function"])
def test_a_stopped_run_ends_as_it_would_have(stored, capsys, name):
    expected = EXPECTED[name]
    run = Run(f"{name}.yaml", stored / name)
    assert f"Resuming after step {expected['stopped_after']}," in run.notices
    assert run["batch_digest"] == expected["batch_digest"]
    assert run["lr"] == expected["lr"]
    assert run["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert run["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-5)
    if "held_out" in expected:
        assert run["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
        origins = [origin for step in steps_of(run.job.evaluation) for origin in step.packs.origins.tolist()]
        assert sorted([source, row] for source, _, row in origins) == expected["held_out"]

    notices = told(capsys)
    assert OTHER_ORDER not in notices and PAIRS_PACKED_ANEW not in notices
    assert (UNCHECKED_ROW_FUNCTION in notices) == (name == "row_function")


def test_a_stopped_run_on_pairs_goes_on_with_the_pairs_that_it_had_not_read(stored, capsys):
    expected = EXPECTED["dpo"]
    run = Run("dpo.yaml", stored / "dpo")
    assert PAIRS_PACKED_ANEW in told(capsys)
    assert run["lr"] == expected["lr"] and run["batch_digest"][:3] == expected["batch_digest"][:3]
    assert run["reward_margin"][3] != 0  # the reference is still the model that the run began with

    rest = [row for step in steps_of(run.job.spec, cursor=run.job.start) for row in step.packs.origins["row"][::2]]
    assert len(rest) == len(set(rest)) == 60 - sum(run["documents"][:3]) // 2
    assert packing.trace("dpo", 4)["batch_digest"] == run["batch_digest"][3]
    with pytest.raises(packing.PackingError, match="Step 2 was trained by an earlier release"):
        packing.trace("dpo", 2)


def test_pairs_that_the_release_had_read_of_its_current_block_do_not_come_again(stored):
    def rows_to_come(**cursor):
        file = stored / "dpo/checkpoints/step-00000003/checkpoint.json"
        record = json.loads(file.read_text())
        start = read_record(record | {"cursor": record["cursor"] | cursor}).cursor
        return Counter(row for step in steps_of(spec, cursor=start) for row in step.packs.origins["row"][::2])

    spec = job_of("dpo.yaml").spec
    all_rows = rows_to_come()
    rest = rows_to_come(pack=1, spans=[7], read="15")
    assert not rest - all_rows and (all_rows - rest).total() == 3


def test_the_history_carries_over():
    history = checkpoints.newest(Location.of("text")).record.history
    expected = EXPECTED["text"]
    assert (history.best_step, history.best_loss) == (2, expected["eval_loss"][0])
    assert history.spikes.recent == tuple(zip(expected["loss"][:3], expected["grad_norm"][:3], strict=True))


def tokens_of_long_rows(steps):
    segments = [segment for step in steps for segment in segments_of(step.packs)]
    return Counter((row, token) for (source, _, row), ids, _ in segments if source == 0 for token in ids)


@pytest.mark.parametrize("has_dropped_file", [True, False])
def test_a_branch_finishes_the_rows_that_the_release_had_only_begun(stored, capsys, has_dropped_file):
    """The release's cursor does not tell them from finished ones, so its block is packed again, if it can be."""
    parent = job_of("text.yaml")
    trained = tokens_of_long_rows(islice(steps_of(parent.spec, 12), EXPECTED["text"]["stopped_after"]))
    branch = ("text.yaml", "data.sources=[data/long.parquet]", "data.seq_len=48", "run.dir=twig")
    everything = tokens_of_long_rows(steps_of(job_of(*branch).spec))
    # The record has the paths of the machine that made the fixture.
    checkpoint = checkpoints.newest(Location.of("text"))
    if has_dropped_file:
        for source in checkpoint.record.config["data"]["sources"]:
            source["path"] = str(stored / "data" / source["path"].rpartition("/")[2])
        checkpoint.commit(checkpoint.record, checkpoint.record.files)

    job = job_of(*branch, "run.branch_from=text")
    both = trained + tokens_of_long_rows(steps_of(job.spec, cursor=job.start))
    assert not everything - both
    assert (both == everything) == has_dropped_file
    assert ("repeats up to a block" in told(capsys)) != has_dropped_file


@pytest.mark.parametrize("name", ["text", "dpo", "windows", "continued_dpo"])
def test_only_real_changes_of_the_config_are_announced(capsys, name):
    """The saved configs have keys that are gone, and the options of other objectives."""
    checkpoint = checkpoints.newest(Location.of(name))
    option = "train.beta" if "dpo" in name else "train.z_loss"
    announce_changes(packing.load_config(f"{name}.yaml", [f"{option}=0.5"]), checkpoint)
    changes = told(capsys).partition(": ")[2].split("; ")
    # The fixtures have moved, and 1c6b19a had other defaults for these.
    not_of_the_user = ("model.name", "data.sources", "train.sharding", "train.activation_checkpointing")
    not_of_the_user += ("train.forward_tokens", "train.compile")
    assert [change.split()[0] for change in changes if not change.startswith(not_of_the_user)] == [option]


@pytest.mark.parametrize("name", ["text", "windows", "continued"])
@pytest.mark.parametrize("key", ["data.seed=1", "data.holdout=0.3", "data.packing=wrap", "train.packs_per_step=1"])
def test_a_changed_stream_key_is_still_refused(name, key):
    with pytest.raises(packing.PackingError, match=f"cannot resume.*{key.partition('=')[0]} was"):
        job_of(f"{name}.yaml", key)


@pytest.mark.parametrize("name", ["text", "windows"])
def test_a_changed_file_is_still_refused(stored, name):
    write(stored / "data/short.parquet", 10, text=sentences(200))
    with pytest.raises(packing.PackingError, match=r"cannot resume.*short\.parquet has changed"):
        job_of(f"{name}.yaml")
    with pytest.raises(packing.PackingError, match=r"another stream.*short\.parquet has changed"):
        packing.Batches(f"{name}.yaml").load_state_dict(json.loads((stored / f"{name}_state.json").read_text()))


def test_a_row_function_is_checked_again_once_the_run_has_saved(stored):
    with pytest.raises(packing.PackingError, match="row function"):
        job_of("row_function.yaml", "data.sources.0.transform=null", "data.sources.0.columns.text=body")
    Run("row_function.yaml", stored / "row_function", stop_at=4)
    (stored / "other_filters.py").write_text((stored / "filters.py").read_text().replace("20", "21"))
    with pytest.raises(packing.PackingError, match="row function"):
        job_of("row_function.yaml", "data.sources.0.transform=other_filters:long_enough")


def test_a_state_of_batches_goes_on(stored):
    batches = packing.Batches("text.yaml")
    batches.load_state_dict(json.loads((stored / "text_state.json").read_text()))
    assert [step.digest for step in batches] == EXPECTED["text_state"]["batch_digest"]


@pytest.mark.parametrize(("name", "step"), [("text", 1), ("text", 3), ("text_branch", 4)])
def test_a_step_of_the_release_can_be_traced(stored, name, step):
    config = packing.load_config(f"{name}.yaml")
    moved = [f"data.sources.{index}.path={source.path}" for index, source in enumerate(config.data.sources)]
    trace = packing.trace(name, step, f"model.name={config.model.name}", *moved)
    assert trace["batch_digest"] == EXPECTED[name]["batch_digest"][step - 1]
    assert trace["documents"]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_an_unfinished_pack_is_finished_with_the_same_packs(stored, capsys):
    first_part = stored / "unfinished/part-000000-000000.parquet"
    content = first_part.read_bytes()
    manifest = packing.pack("pack.yaml", "data.actors=1", out=stored / "unfinished")
    assert "Resuming after" in told(capsys)
    assert first_part.read_bytes() == content
    assert manifest["packs"] == EXPECTED["unfinished"]["packs"]
    assert pq.read_table(stored / "unfinished")["rows"].to_pylist() == EXPECTED["unfinished"]["rows"]
