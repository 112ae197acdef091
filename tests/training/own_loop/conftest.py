import pytest

from tests.training.own_loop.plain import engine_of


@pytest.fixture(scope="session")
def _shared_engine(model, tmp_path_factory):
    with engine_of(model, "data.chat_template=alpaca") as engine:
        yield engine, engine.save(tmp_path_factory.mktemp("untrained"))


@pytest.fixture
def engine(_shared_engine):
    """One worker in this process, with the weights that it began with and no gradient."""
    engine, untrained = _shared_engine
    engine.load(untrained)
    return engine
