"""Train a model from the configs in conf/. `python train.py --help` lists the choices."""

import sys
from pathlib import Path

from batchloom.cli.train import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], Path(__file__).parent / "conf", "config"))
