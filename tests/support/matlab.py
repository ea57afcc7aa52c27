"""Files laid out as MATLAB's `save -v7.3` lays them out. Shapes are HDF5's, the reverse of MATLAB's."""

import h5py
import numpy as np

CLASSES = {"float64": "double", "float32": "single"}


def matlab_file(path):
    return h5py.File(path, "w", userblock_size=512)


def write_array(group, name, value):
    if isinstance(value, dict):
        struct = group.create_group(name)
        struct.attrs["MATLAB_class"] = np.bytes_("struct")
        for field, inner in value.items():
            write_array(struct, field, inner)
        return struct
    is_text = isinstance(value, str)
    values = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None] if is_text else value
    if not values.size:
        array = group.create_dataset(name, data=np.uint64(values.shape[::-1]))
        array.attrs["MATLAB_empty"] = np.uint8(1)
    elif values.nbytes > 4096:
        array = group.create_dataset(name, data=values, compression="gzip")
    else:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        array = group.create_dataset(name, data=values, dcpl=compact)
    array.attrs["MATLAB_class"] = np.bytes_("char" if is_text else CLASSES.get(values.dtype.name, values.dtype.name))
    return array


def write_cells(file, name, values, shape):
    targets = file.require_group("#refs#")
    # Names in another order than the cells'.
    references = [write_array(targets, f"{999_999 - len(targets)}", value).ref for value in values]
    cells = file.create_dataset(name, data=np.reshape(references, shape), dtype=h5py.ref_dtype)
    cells.attrs["MATLAB_class"] = np.bytes_("cell")
    return cells
