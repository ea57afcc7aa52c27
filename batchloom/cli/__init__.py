"""The `batchloom` command."""
