"""Every use of a private name of torch, transformers or peft. Ray's are in `runtime/compat.py`."""
