"""Single requests to remote stores. Only these modules know fsspec."""
