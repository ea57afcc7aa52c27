"""What formats that are built on HDF5 and NPZ say about their arrays: netCDF, AnnData, 10x, SciPy and MATLAB."""
