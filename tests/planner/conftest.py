import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def _leave_no_fake_process_group():
    yield
    if dist.is_initialized() and dist.get_backend() == "fake":
        dist.destroy_process_group()
    torch.compiler.reset()
