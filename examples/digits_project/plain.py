"""A DataModule in plain Python."""

from lightning.pytorch import Trainer, seed_everything
from model import DigitModel

from batchloom import HDF5DataModule

if __name__ == "__main__":
    seed_everything(0)
    data = HDF5DataModule(train="digits.h5", val=0.2, fields=["x", "y"], batch_size=64)
    Trainer(max_epochs=5, log_every_n_steps=10).fit(DigitModel(), datamodule=data)
