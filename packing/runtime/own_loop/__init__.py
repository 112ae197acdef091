"""Where the workers of `packing.Engine` run.

launch        in the caller's process or on Ray
ray_workers   the driver's side of the workers on Ray
actor         one such worker's process
"""
