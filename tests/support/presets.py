"""DataModules built from the shipped configs."""

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from support import ROOT


def datamodule(name, folder, *overrides):
    overrides = [f"datamodule={name}", f"data_dir='{folder}'", "datamodule.return_index=true", *overrides]
    with initialize_config_dir(str(ROOT / "batchloom" / "conf"), version_base="1.3"):
        return instantiate(compose("batchloom_train", overrides).datamodule)


def samples_of(loader):
    for batch in loader:
        for place, index in enumerate(batch["index"].tolist()):
            yield index, {key: values[place].numpy() for key, values in batch.items()}
