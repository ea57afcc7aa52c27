"""Data for the experiments: the embedded digits, converters and synthetic files."""
