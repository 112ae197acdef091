"""Python imports this as it starts, in every process under the stand-in, Ray's workers included.

It imports no torch itself. It waits until the program imports a library with CUDA operators, and then gives those
operators their values.
"""

import atexit
import gc
import importlib.machinery
import os
import sys
import time

LIBRARIES = ("torch", "bitsandbytes", "packing.model.weights.experts.triton_kernels")
# Their kernels are not torch operators, so they can be given no values.
WITHOUT_VALUES = ("flash_attn", "flash_attn_interface", "fla", "causal_conv1d", "mamba_ssm")


class ImportWatcher:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in LIBRARIES else None
        if spec is None:
            return None
        run_module = spec.loader.exec_module

        def run_module_and_add_values(module):
            run_module(module)
            if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
                importlib.import_module("standin_values").after_import(name)

        spec.loader.exec_module = run_module_and_add_values
        return spec


def is_autograd_busy():
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/stat") as file:
                name, _, figures = file.read().partition("(")[2].rpartition(") ")
        except OSError:  # the thread has ended
            continue
        if name.startswith("pt_autograd") and figures.startswith("R"):
            return True
    return False


@atexit.register
def wait_for_autograd():
    """torch's thread for a GPU frees a pass after `backward` returns, and aborts if Python is shutting down by then.

    A script here may end a millisecond after its last step, since no device keeps it waiting.
    """
    deadline = time.monotonic() + 10
    while is_autograd_busy() and time.monotonic() < deadline:
        time.sleep(0.01)


gc.set_threshold(700, 10, 1000)  # as tests/site/sitecustomize.py does, which this file hides
sys.meta_path.insert(0, ImportWatcher())
if not os.environ.get("STANDIN_NO_VALUES"):
    sys.modules.update(dict.fromkeys(WITHOUT_VALUES))  # they then count as not installed
    # What is loaded from these caches comes without the graph that gives it its values.
    os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
