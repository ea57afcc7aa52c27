# The default Trainer, on one GPU. It fails if there is none.
defaults: [default, _self_]

accelerator: gpu
