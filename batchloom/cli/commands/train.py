"""Train a model from Hydra configs, and test it if there is a test split.

    batchloom train [GROUP=CHOICE ...] [KEY=VALUE ...] [--config-dir FOLDER] [--multirun]
    batchloom train model=regressor datamodule=npz datamodule.train=table.npz datamodule.val=0.1

`--cfg job` shows every key and its value, without training. `--hydra-help` lists Hydra's other flags.
"""

import textwrap
from typing import Any

from batchloom.cli.hydra_app import run_hydra_app
from batchloom.cli.search_path import TRAIN_CONFIG, group_choices, offering_train_config, users_folders


def run(arguments: list[str]) -> int:
    with offering_train_config(users_folders(arguments)):
        return run_hydra_app(TRAIN_CONFIG, arguments, _train)


def help_text(arguments: list[str]) -> str:
    lines = [f"{group}: {', '.join(names)}" for group, names in group_choices(arguments).items()]
    listing = [textwrap.fill(line, 116, initial_indent="  ", subsequent_indent="      ") for line in lines]
    return "\n".join([__doc__, "groups:", *listing, ""])


def _train(config: Any) -> None:
    from batchloom.cli.training.fit import fit_and_test  # so that `--cfg` need not wait for Lightning

    fit_and_test(config)
