"""What `ray job submit` runs: python jobs/train.py CONFIG [key=value ...]"""

import sys

from packing.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
