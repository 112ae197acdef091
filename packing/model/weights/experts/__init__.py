"""A mixture's experts, stacked in 3-D weights.

forward          running a layer's experts, with or without an adapter
fan_out          copying each row to its experts or ranks, and summing the results
grouped          one matmul for all experts, by whichever kernel the device has
triton_kernels   that kernel for GPUs on which torch has none
nf4              the stacks in 4 bits, for QLoRA
"""
