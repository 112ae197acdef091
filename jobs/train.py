"""What `ray job submit` runs: python jobs/train.py CONFIG [key=value ...]"""

import os
import sys
from pathlib import Path

from packing.cli import main

if __name__ == "__main__":
    if pid_file := os.environ.get("DRIVER_PID_FILE"):  # for the hook in rayjob.yaml
        Path(pid_file).write_text(str(os.getpid()))
    main(["train", *sys.argv[1:]])
