"""The simulations on documents' lengths foretell what other settings give."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

import packing
from packing.cli import app
from packing.core.errors import PackingError
from packing.reports import survey
from packing.stream.remarks import announce
from tests.formats.chats import chat_config, exchange, jsonl
from tests.support import config_of, documents_of, epoch_of, sentences, spec_of, write
from tests.training.ranks import job_of
from tests.reports.command import run_inspect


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
