"""Values for eager operators.

Each CUDA operator really runs, so it checks its arguments and allocates its results. Its kernel does nothing, so the
CPU's kernel computes the values, and they are copied in.
"""

import functools
import warnings
from contextlib import contextmanager

import torch

from standin_values.cpu_kernels import CPU_KERNELS
from standin_values.host import CPU, map_leaves, on_host, wants_values, without_values, write_values

# These launch no kernel, so CUDA's own code is all that they need.
COMPUTE_NOTHING = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# The host code of these reads what one of their kernels wrote. They run on the CPU alone, and count as one wait.
READ_THEIR_RESULT = {"_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_consecutive", "unique_dim"}
_registrations = []  # torch takes a registration back when its `Library` is collected


def give_values_to_operators(namespace):
    library = torch.library.Library(namespace, "IMPL")
    _registrations.append(library)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for full_name in torch._C._dispatch_get_all_op_names():
            own_namespace, _, name_and_overload = full_name.partition("::")
            name, _, overload = name_and_overload.partition(".")
            if own_namespace != namespace or name in COMPUTE_NOTHING:
                continue
            if not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA") and full_name != "aten::copy_":
                continue
            operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            if not operator.is_view:
                cuda_kernel = torch.library.get_kernel(full_name, "CUDA").call_boxed
                kernel = functools.partial(_run_with_values, operator, cuda_kernel)
                library.impl(name_and_overload, kernel, "CUDA", with_keyset=True, allow_override=True)


def _run_with_values(operator, cuda_kernel, dispatch_keys, *args, **kwargs):
    name = operator._opname
    first_tensor = next((argument for argument in args if isinstance(argument, torch.Tensor)), None)
    if name in READ_THEIR_RESULT or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return _run_on_cpu_and_wait(operator, first_tensor.device, args, kwargs)
    if name == "pow" and not isinstance(args[0], torch.Tensor):  # CUDA's makes a tensor that Python cannot take
        base = first_tensor.new_full((), args[0], dtype=torch.result_type(*args))
        return torch.pow(base, first_tensor, **kwargs)

    tensor_args = _numbers_as_tensors(operator, args, first_tensor)
    run_cuda = functools.partial(cuda_kernel, dispatch_keys, *tensor_args, **kwargs)
    if name == "copy_":
        run_cuda()
        on_host(args[0]).copy_(on_host(tensor_args[1]))
        return args[0]
    if not wants_values():
        return run_cuda()

    # The CPU runs first, and on copies of what the operator changes: CUDA's host code may itself clear or fill those.
    schema = operator._schema.arguments
    positional_names = [argument.name for argument in schema[: len(args)]]
    cpu_args = args if torch._C._should_allow_numbers_as_tensors(name) else tensor_args
    arguments = dict(zip(positional_names, cpu_args, strict=True)) | kwargs
    changed = [argument.name for argument in schema if argument.is_write and arguments.get(argument.name) is not None]
    host = map_leaves(on_host, arguments)
    host |= {key: map_leaves(torch.clone, host[key]) for key in changed}
    try:
        with _seeded_by_the_gpu(operator, arguments.get("generator")):
            cpu_kernel = CPU_KERNELS.get(name, operator)
            values = cpu_kernel(*(host[key] for key in positional_names), **{key: host[key] for key in kwargs})
    except Exception as error:
        with without_values():
            run_cuda()  # CUDA's own complaint comes first, if it has one
        error.add_note(f"Raised by the stand-in's CPU kernel for {operator}, and not by CUDA's host code.")
        raise
    with without_values():
        results = run_cuda()

    if not changed:
        write_values(results, values)
        return results
    write_values([arguments[key] for key in changed], [host[key] for key in changed])
    returns_its_first_argument = name.endswith("_") and not name.startswith(("_foreach", "_fused"))
    return args[0] if returns_its_first_argument else results


def _run_on_cpu_and_wait(operator, device, args, kwargs):
    def to_device(value):
        return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value

    values = operator(*map_leaves(on_host, args), **map_leaves(on_host, kwargs))
    torch.cuda.current_stream().synchronize()
    return map_leaves(to_device, values)


def _numbers_as_tensors(operator, args, first_tensor):
    """Where a number stands for a tensor, as in `x + 1`, Python gets the number, and the CUDA kernel wants a tensor."""
    return [
        torch.tensor(value, dtype=torch.result_type(first_tensor, value), device=CPU)
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(args, operator._schema.arguments, strict=False)
    ]


@contextmanager
def _seeded_by_the_gpu(operator, generator):
    """Draw random numbers from the state of the GPU's generator, which the CUDA operator then advances."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    cpu_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
    yield
    torch.set_rng_state(cpu_state)
