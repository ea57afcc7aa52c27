"""What `Normalize` measures: the channels of a field, its real values, and their moments."""
