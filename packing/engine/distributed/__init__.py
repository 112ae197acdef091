"""The device mesh, and how weights and gradients are spread over it: DDP, FSDP and expert parallelism."""
