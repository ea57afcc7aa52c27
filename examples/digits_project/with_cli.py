"""A DataModule from LightningCLI."""

from lightning.pytorch.cli import LightningCLI
from model import DigitModel

from batchloom import HDF5DataModule

if __name__ == "__main__":
    LightningCLI(DigitModel, HDF5DataModule)
