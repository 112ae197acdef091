"""Values for the Triton kernels of a mixture's experts. Each is really built and launched."""

import functools

import torch

from standin_values.host import on_host, write_values


def give_values_to_grouped_matmuls(kernels):
    kernels.multiply = functools.partial(_run_with_values, kernels.multiply, _multiply)
    kernels.outer_products = functools.partial(_run_with_values, kernels.outer_products, _outer_products)


def _run_with_values(launch, cpu_kernel, left, right, ends):
    result = launch(left, right, ends)
    with torch._C._DisableTorchDispatch():
        write_values(result, cpu_kernel(on_host(left).float(), on_host(right).float(), on_host(ends)[:-1].tolist()))
    return result


def _multiply(rows, matrices, cuts):
    return torch.cat([run @ matrix for run, matrix in zip(rows.tensor_split(cuts), matrices, strict=True)])


def _outer_products(left, right, cuts):
    runs = zip(left.tensor_split(cuts), right.tensor_split(cuts), strict=True)
    return torch.stack([left_run.T @ right_run for left_run, right_run in runs])
