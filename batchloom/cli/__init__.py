"""The `batchloom` command.

`main.py` finds the subcommand in `commands/`, which has one module for each. They do their work with:

- `inspection/`, for the commands that look at data: `inspect`, `check`, `bench` and `preview`;
- `training/` and `hydra_app.py`, for the commands that run a Trainer: `train`, `evaluate` and `predict`.

torch, Lightning and Hydra are slow to import. So a command imports them inside the function that needs them, and
`--help` and mistakes in the arguments show at once.
"""
