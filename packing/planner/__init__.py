"""Planning a step with no GPU and no weights: the real engine runs on fake tensors, and its kernels are costed.

tuning     resolves a run's `auto` settings, or falls back to safe ones
process    the planner's own process, which it needs for a fake process group
search     finds the fastest settings that fit, and the fewest GPUs
tracer     traces one step with given settings, using tracing/
timeline   a traced step, and its peak memory
timing     how long a traced step takes
gpus       the rates of each GPU
host       the CPU time of launching a step

The engine runs as the first rank of a fake process group. Only the first layer, the last, and one of each kind between
them run, and the others repeat those. A compiled layer is lowered and fused by inductor under its rules for Triton, and
its schedule is costed without being built. A vision tower's shapes follow its values, so it is not traced.

FSDP's and DDP's collectives hide behind the next layer as far as they can, at the rate of the link within a node or
between nodes. An offloaded input's copy hides behind its own layer, at PCIe's rate. An all-to-all hides behind nothing.
Not modelled is the copy that attention makes of a stem's queries: the trial in engine/warm_up.py covers it.
"""
