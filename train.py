"""`batchloom train` with the configs in conf/. `python train.py --help` lists the choices."""

import sys
from pathlib import Path

from batchloom.cli.main import main

if __name__ == "__main__":
    config_folder = Path(__file__).resolve().parent / "conf"
    arguments = ["train", f"--config-path={config_folder}", "--config-name=config", *sys.argv[1:]]
    sys.exit(main(arguments))
