"""A checkpoint's files stay small, however large its tensors are."""

import tracemalloc

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from packing.checkpoint import tensor_store
from packing.checkpoint.tensor_store import TensorStore
from packing.storage import retries
from packing.storage.location import Location
from tests.bucket import Fault, serving
from tests.storage.clock import use_instant_clock
from tests.training.ranks import on_ranks

FILE_BYTES = 1 << 18
HEADER_BYTES = 20_000  # torch.save's own, for the few tensors of one file


def make_tensors():
    torch.manual_seed(0)
    return {
        "rows": torch.randn(3001, 100),
        "experts": torch.randn(3, 500, 300),  # one of them is larger than a file
        "flat": torch.randint(256, (700_001,), dtype=torch.uint8),
        "transposed": torch.randn(300, 1001).bfloat16().T,
        "small": torch.randn(7),
        "step": torch.tensor(3.0),
    }


def test_large_tensors_and_shards_are_saved_in_small_files_that_torch_itself_reads(tmp_path):
    def save_and_load():
        tensor_store._FILE_BYTES = FILE_BYTES
        mesh = init_device_mesh("cpu", (2,))
        tensors = make_tensors()
        for name in ("rows", "experts"):
            tensors[name] = distribute_tensor(tensors[name], mesh, [Shard(0)])
        store = TensorStore(Location.of(tmp_path))
        store.save(tensors, dist.group.WORLD)

        by_columns = distribute_tensor(torch.zeros(3001, 100), mesh, [Shard(1)])
        store.load({"rows": by_columns})
        assert torch.equal(by_columns.full_tensor(), make_tensors()["rows"])
        return store.written

    first, second = on_ranks(2, save_and_load)
    sizes = Location.of(tmp_path).files()
    assert sizes == {name: size for name, (size, _) in (first | second).items()}
    assert max(sizes.values()) < FILE_BYTES + HEADER_BYTES
    expected = make_tensors()
    assert sum(sizes.values()) < 1.05 * sum(tensor.nbytes for tensor in expected.values())  # nothing is saved twice

    loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_an_upload_holds_one_file_in_memory_and_an_outage_repeats_only_that_file():
    def save(uri):
        tensor_store._FILE_BYTES = 1 << 20
        use_instant_clock()
        store = TensorStore(Location.of(uri))
        store.save({"first": torch.zeros(1)}, dist.group.WORLD)  # so that all imports are done
        weight = torch.arange(2 << 20, dtype=torch.float32)
        tracemalloc.start()
        store.save({"weight": weight}, dist.group.WORLD)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        loaded = {"weight": torch.zeros_like(weight)}
        store.load(loaded)
        assert torch.equal(loaded["weight"], weight)
        return peak_bytes, len(retries.PROCESS.clock.pauses)

    with serving() as bucket:
        bucket.faults = [Fault("__0_5.distcp", times=3)]
        uri = bucket("checkpoint")
        ((peak_bytes, pauses),) = on_ranks(1, lambda: save(uri))
        uploads = [request.rpartition("/")[2] for request, _ in bucket.requests if request.startswith("PUT")]
    assert pauses == 3
    assert peak_bytes < 3 << 20
    assert uploads.count("__0_4.distcp") == uploads.count("__0_7.distcp") == 1


def test_loading_tensors_one_by_one_reads_the_metadata_once_for_each_save(tmp_path):
    """Otherwise an export's time grows with the square of the number of tensors."""
    store = TensorStore(Location.of(tmp_path))
    for expected in ({"first": torch.ones(2), "second": torch.ones(3)}, {"third": torch.ones(4)}):
        store.save(expected, group=None)
        assert store.shapes().keys() == expected.keys()
        (tmp_path / ".metadata").unlink()
        for name, tensor in expected.items():
            loaded = torch.zeros_like(tensor)
            store.load({name: loaded}, alone=True)
            assert loaded.equal(tensor)
