"""File formats: which arrays a file holds, and where their bytes lie. To add one, start with `container.py`."""
