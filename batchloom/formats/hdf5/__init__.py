"""HDF5 files. h5py reads the metadata, and the values only where the kernel is not sure to read them correctly.

`container.py` finds an array, and `describe.py` chooses its reader.
"""
