"""`batchloom train` with the configs in conf/. `python train.py --help` lists the choices."""

import sys
from pathlib import Path

from batchloom.cli.main import main

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / "conf"
    sys.exit(main(["train", f"--config-path={folder}", "--config-name=config", *sys.argv[1:]]))
