"""`packing score` on forked ranks, and what plain transformers gives for the same documents."""

import pyarrow.parquet as pq
import torch

from packing.api.load_config import load_config
from packing.api.score import score_with
from packing.storage.location import Location
from packing.training.scoring import worker
from tests.training.ranks import LocalContext, on_ranks


def score(tree, *overrides, out=None, top_k=None, ranks=1, before=lambda: None):
    """Do what `packing.score` does, without Ray. `before` is called on each rank first, to plant a fault."""

    def run_workers(job):
        job = job.for_workers(ranks)

        def work():
            before()
            worker.run(job, LocalContext(job, stop_at=None), torch.device("cpu"))

        on_ranks(ranks, work)

    config = load_config(tree, overrides).with_code_loaded()
    return score_with(run_workers, config, Location.of(out) if out else None, top_k, on_one_machine=True)


def lines_of(folder):
    return pq.read_table(folder).to_pylist()


@torch.no_grad()
def assert_scored_as_alone(lines, model):
    """Check each line against `model` on that line's tokens alone."""
    assert lines
    for line in lines:
        ids = torch.tensor(line["input_ids"])
        labels = torch.tensor(line["labels"])
        is_target = labels != -100
        assert not is_target[0]
        # Row i describes the prediction of token i.
        predictions = model(ids[None]).logits[0].log_softmax(-1).roll(1, 0) * is_target[:, None]
        expected = predictions.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(line["log_probs"]), expected, atol=2e-5, rtol=0)
        assert abs(line["log_prob"] - expected.sum()) < 1e-3
        assert line["target_tokens"] == is_target.sum()
        if "top_ids" in line:
            top_ids = torch.tensor(line["top_ids"])
            top_log_probs = torch.tensor(line["top_log_probs"])
            torch.testing.assert_close(top_log_probs, predictions.topk(top_ids.shape[1]).values, atol=2e-5, rtol=0)
            torch.testing.assert_close(top_log_probs, predictions.gather(1, top_ids), atol=2e-5, rtol=0)
            assert not top_ids[~is_target].any()
