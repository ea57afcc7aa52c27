"""A DataModule in plain Python."""

from lightning.pytorch import Trainer, seed_everything
from model import DigitModel

from batchloom import HDF5DataModule

if __name__ == "__main__":
    seed_everything(0)
    datamodule = HDF5DataModule(train="digits.h5", val=0.2, fields=["x", "y"], batch_size=64)
    trainer = Trainer(max_epochs=5, log_every_n_steps=10)
    trainer.fit(DigitModel(), datamodule=datamodule)
