"""A DataModule from this project's own Hydra config. `datamodule: hdf5` comes from the installed batchloom."""

import hydra
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from model import DigitModel


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    seed_everything(config.seed)
    model = DigitModel(config.lr)
    datamodule = instantiate(config.datamodule)
    trainer = Trainer(**config.trainer)
    trainer.fit(model, datamodule=datamodule)


if __name__ == "__main__":
    main()
