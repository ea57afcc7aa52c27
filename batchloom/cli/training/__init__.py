"""Running a Trainer from a Hydra config, for `train`, `evaluate` and `predict`.

`fit` trains, and `saved_run` stores the config in each checkpoint. `checkpoint_config` composes that config again for
`inference`, which evaluates and predicts.
"""
