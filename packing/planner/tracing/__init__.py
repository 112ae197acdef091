"""Running the engine on fake tensors, and recording what it would do on a GPU.

small_model   a copy of the model in which a few layers stand in for all
fake_gpu      a fake process group, and patches that make the CPU behave as a GPU does
fake_engine   the engine, less what needs values
spans         cuts a step into spans, and repeats them to the model's full depth
meter         records each kernel and each allocation
operators     the kernels that an operator launches
fusion        the kernels of a compiled graph
scans         the kernels of a scan, from two short rows
"""
