"""The Hydra configs that ship with batchloom."""
