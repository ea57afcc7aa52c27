"""The Hydra configs that ship with batchloom."""

from pathlib import Path

CONFIG_FOLDER = Path(__file__).parent
