"""The inner loops of reading: compiled where that was possible, and otherwise in NumPy."""
