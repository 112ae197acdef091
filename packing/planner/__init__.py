"""Planning a step with no GPU and no weights: the real engine runs on fake tensors, and its kernels are costed.

tuning     resolves a run's `auto` settings, or falls back to safe ones
process    the planner's own process, which it needs for a fake process group
search     finds the fastest settings that fit, and the fewest GPUs
tracer     traces one step with given settings, using tracing/
timeline   a traced step, and its peak memory
timing     how long a traced step takes
gpus       the rates of each GPU
"""
