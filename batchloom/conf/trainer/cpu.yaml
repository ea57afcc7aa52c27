# The default Trainer, on the CPU even if there is a GPU.
defaults: [default, _self_]

accelerator: cpu
