"""HDF5 files. h5py reads the metadata, and the values only where nothing else is sure to be right."""
