"""Planning a step with no GPU and no weights: the real step runs on fake tensors, and its kernels are costed.

process    the planner has a process of its own, since it needs a fake process group
search     the fastest settings that fit, and the fewest GPUs
tracer     runs `TrainStep` on a few of the model's layers
meter      notes each kernel and each allocation
fusion     does so for a compiled graph, from inductor's schedule
timeline   from those notes to the whole model's memory and time
"""
