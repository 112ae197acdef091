"""What the fork server of `ranks.py` does once, so that no rank has to.

Without it, a small run spends most of its time on imports and on tables that libraries build on first use.
Nothing here may leave a thread or a process group behind, since neither survives a fork.
"""

import gc
import importlib
import importlib.util

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

MODULES = (
    "tests.training.ranks",
    "tests.engine.steps",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "torch._inductor.compile_fx",
    "peft",
    "pandas",
    "fastokens",
    "bitsandbytes",  # peft imports it for the first adapter
)


def _import_modules():
    for name in MODULES:
        package = name.partition(".")[0]
        if importlib.util.find_spec(package):
            importlib.import_module(name)


def _compile_a_function():
    """Make dynamo and AOTAutograd import their parts and build their tables, and forget the graph."""
    weight = torch.ones(2, 2, requires_grad=True)
    torch.compile(lambda matrix: (matrix @ matrix).sum(), backend="aot_eager", dynamic=True)(weight)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


torch.set_num_threads(1)
_import_modules()
get_checkpoint_conversion_mapping("llama")  # the first `from_pretrained` compiles a thousand regular expressions
if not torch.version.cuda:  # in a CUDA build, autograd would start a thread for each device
    _compile_a_function()
gc.collect()
gc.freeze()  # or a rank's first full collection would touch, and so copy, every page of the server
