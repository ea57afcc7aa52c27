"""DataModules built from the shipped configs."""

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from support import ROOT


def datamodule(name, folder, *overrides):
    """The preset `name` on the files in `folder`. Its batches have an `index`."""
    overrides = [f"datamodule={name}", f"data_dir='{folder}'", "datamodule.return_index=true", *overrides]
    with initialize_config_dir(str(ROOT / "batchloom" / "conf"), version_base="1.3"):
        return instantiate(compose("batchloom_train", overrides).datamodule)


def samples_of(loader):
    """The index and the values of each sample of an epoch."""
    for batch in loader:
        for row, index in enumerate(batch["index"].tolist()):
            yield index, {key: values[row].numpy() for key, values in batch.items()}
