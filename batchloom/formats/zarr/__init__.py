"""Zarr stores of versions 2 and 3, in a folder, a zip or behind a URL. The `zarr` package is not used."""
