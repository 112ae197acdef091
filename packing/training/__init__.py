"""How the training step runs: its settings, its parallel layout, recomputation and compilation, and the planner.

All of it runs on a bare GPU host, which has neither Ray nor pydantic.
"""
