import sys

import pytest

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.training.job.extras import check_extras


@pytest.mark.parametrize(
    "overrides, library",
    [
        (["model.lora=true"], "peft"),
        (["model.lora=true", "model.quantize=nf4"], "bitsandbytes"),
        (["train.optimizer=adamw_8bit"], "bitsandbytes"),
        (["train.float8=true"], "torchao"),
    ],
)
def test_a_missing_library_is_named_with_the_command_that_installs_it(overrides, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    plain = {"model": {"name": "org/model"}, "data": {"sources": ["rows.jsonl"]}}
    check_extras(load_config(plain, []))
    with pytest.raises(PackingError, match=f"pip install {library}$"):
        check_extras(load_config(plain, overrides))
