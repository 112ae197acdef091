"""A stand-in for an NVIDIA GPU, under a CUDA build of torch. docs/gpu.md says how to use it and what it can show."""

import ctypes


def is_active():
    """Whether this process was started by the launcher, or by a process that was."""
    return hasattr(ctypes.CDLL(None), "standin_launches")


def launches():
    """The kernels, copies and collectives that this process has launched so far."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "standin_launches").value


def waits():
    """How often this process has waited for the GPU so far."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "standin_waits").value
