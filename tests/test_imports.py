"""import-linter keeps the layers. These run the imports, as on a host that lacks some libraries."""

import inspect
import subprocess
import sys

import pytest

import packing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "banned"),
    [
        (
            "runtime.pipeline runtime.feeder runtime.ray_train.fit runtime.own_loop.actor training.worker.context",
            "torch transformers",
        ),
        (
            "engine.engine engine.loading.build planner.tuning planner.search stream.pack.packers",
            "ray pydantic fastokens",
        ),
        ("model.isolation.prepare model.weights.load", "ray pydantic pyarrow fastokens"),
    ],
)
def test_a_part_loads_without_the_libraries_that_it_does_not_need(modules, banned):
    code = f"import sys; sys.modules.update(dict.fromkeys({banned.split()}))\n"  # importing any of these now fails
    subprocess.run(
        [sys.executable, "-c", code + "\n".join(f"import packing.{module}" for module in modules.split())], check=True
    )


def test_every_public_name_is_a_plain_function_or_class():
    released = "Batches PackingError dataset export inspect load_config pack prepare_model report trace train verify"
    assert set(packing.__all__) >= set(released.split())
    for name in packing.__all__:
        assert inspect.isfunction(getattr(packing, name)) or inspect.isclass(getattr(packing, name))
