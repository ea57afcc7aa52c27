# One process for each GPU. Without a GPU, set the number of processes: trainer.devices=2
defaults: [default, _self_]

strategy: ddp
devices: auto
