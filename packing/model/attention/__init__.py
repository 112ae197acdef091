"""Varlen attention: the function that transformers calls, and the kernels beneath it."""
