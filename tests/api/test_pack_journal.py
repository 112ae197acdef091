"""What a `pack` that is cut short keeps. The blocks are made in this process, so no test here starts Ray."""

import os
from contextlib import suppress
from unittest.mock import Mock

import pytest

from packing.api import pack as command
from packing.storage.location import Location
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from tests.bucket import serving
from tests.support import config_of, spec_of

SECONDS_PER_BLOCK = 4


class Killed(BaseException):
    """Nothing catches it, and nothing is saved on its way out."""


@pytest.fixture(scope="module")
def spec(model, corpus):
    return spec_of(config_of(model, corpus, block_bytes=1000))


@pytest.fixture(scope="module")
def pack(spec):
    """A function that packs into a folder, and returns how many blocks it made. It is killed after `blocks`."""
    clock = Mock(monotonic=Mock(return_value=0))
    prepared = list(local_blocks(spec, Address(), 1))
    starts = [Address(), *(block.following for block in prepared)]

    def run(folder, blocks=None, max_tokens=None):
        made = []

        def make_blocks(spec, address, epochs, pool):
            for block in prepared[starts.index(address) :]:
                if len(made) == blocks:
                    raise Killed
                made.append(block)
                clock.monotonic.return_value += SECONDS_PER_BLOCK
                yield block

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            patch.setattr(command, "time", clock)
            patch.setattr(command, "ray_blocks", make_blocks)
            patch.setattr("packing.stream.pack.output._FILE_BYTES", 30_000)
            output = command._Output(spec, Location.of(folder), lease=None, max_tokens=max_tokens, revisions=[None])
            output._run_pipeline(pool=None, progress=Mock(), visibility=Mock())
            output.finish()
        return len(made)

    return run


@pytest.fixture(scope="module")
def unbroken(pack, tmp_path_factory):
    """The number of blocks, and the files, of a pack that is not killed."""
    folder = tmp_path_factory.mktemp("unbroken")
    return pack(folder), content_of(folder)


def content_of(folder):
    location = Location.of(folder)
    return {name: (location / name).read() for name in location.files()}


@pytest.mark.parametrize("blocks", [4, 9, 14])
def test_a_killed_pack_loses_seconds_of_work_and_ends_with_the_same_files(pack, unbroken, tmp_path, blocks):
    total, files = unbroken
    assert 2 < len(files) < total / 4  # the manifest, and few parts

    made = pack(tmp_path / "killed", blocks) + pack(tmp_path / "killed")
    assert total <= made <= total + 10 // SECONDS_PER_BLOCK
    assert content_of(tmp_path / "killed") == files
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(files)


def test_a_pack_that_is_killed_twice_finishes_in_object_storage(pack, unbroken):
    total, files = unbroken
    with serving() as bucket:
        made = [pack(bucket("out"), blocks) for blocks in (4, 4, None)]
        assert sum(made) < total + 4
        assert content_of(bucket("out")) == files


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 100)], ids=["lost", "cut"])
def test_a_damaged_journal_costs_only_its_work(pack, unbroken, tmp_path, damage):
    total, files = unbroken
    pack(tmp_path / "killed", blocks=4)
    (entry,) = (tmp_path / "killed/_journal").iterdir()
    damage(entry)
    assert pack(tmp_path / "killed") == total
    assert content_of(tmp_path / "killed") == files


def test_the_command_may_change_until_the_first_file_is_whole(pack, unbroken, tmp_path):
    total, files = unbroken
    pack(tmp_path, blocks=4, max_tokens=10**6)
    assert pack(tmp_path) == total
    assert content_of(tmp_path) == files
