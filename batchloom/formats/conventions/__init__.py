"""What formats that are built on HDF5 and NPZ say about their arrays: netCDF, AnnData, 10x, SciPy and MATLAB.

`opening.open_array` is the way in. It asks each convention in turn whether it knows the array.
"""
