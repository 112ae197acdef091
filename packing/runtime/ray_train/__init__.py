"""Running a job on Ray Train.

On the driver, `supervisor.py` makes one attempt after another, each a call of Ray Train (`fit.py`). Every worker joins
a process group (`process_group.py`) and runs `worker.py`. Workers and driver talk through `event_queue.py`.
"""
