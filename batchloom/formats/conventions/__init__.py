"""What formats that are built on HDF5, Zarr and NPZ say about their arrays: netCDF, AnnData, OME, SciPy and others.

`opening.open_array` is the way in. It asks each convention in turn whether it knows the array.
"""
