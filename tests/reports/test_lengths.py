"""The simulations on documents' lengths foretell what other settings give."""

import pytest

import packing
from tests.support import config_of


def test_the_comparisons_are_what_the_other_settings_give(model, corpus):
    config = config_of(model, corpus, overlong="truncate")
    details = packing.inspect(config)["details"]
    assert [row["packer"] for row in details["packers"][:4]] == ["fair", "best_fit", "in_order", "wrap"]
    assert [row["seq_len"] for row in details["seq_lens"]] == [16, 32, 64, 128, 256]
    for row in details["packers"][:4]:
        assert row["fill"] == pytest.approx(packing.inspect(config, f"data.packing={row['packer']}")["fill"], abs=0.03)
    for row in details["seq_lens"]:
        other = packing.inspect(config, f"data.seq_len={row['seq_len']}")
        assert row["lost_tokens"] == pytest.approx(1 - other["tokens"] / other["input_tokens"])
    dropping = packing.inspect(config, "data.overlong=drop")
    assert (
        details["sources"]["corpus"]["lengths"]["lost_tokens"]["drop"]
        == dropping["dropped_tokens"] / dropping["input_tokens"]
    )
