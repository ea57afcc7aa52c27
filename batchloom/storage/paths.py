"""From a path, folder, glob or list file to the data files that it names."""

import codecs
import glob
import os
import re
from collections.abc import Callable, Iterable

from natsort import natsort_keygen

from batchloom.errors import DataError
from batchloom.sizes import MIB
from batchloom.storage.formats import format_of, lookalike

DATA_SUFFIXES = frozenset({".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".npz", ".npy"})
MAX_LIST_BYTES = 256 * MIB
_MAX_LIST_DEPTH = 8
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_natural_key = natsort_keygen()


def naturally_sorted(names: Iterable[str]) -> list[str]:
    """`2` before `10`. Names such as `1` and `01` tie, so they are put in plain order first."""
    return sorted(sorted(names), key=_natural_key)


def is_array_file(path: str) -> bool:
    # By suffix too: a damaged shard must be an error, not be passed over.
    return os.path.splitext(path)[1].lower() in DATA_SUFFIXES or format_of(path) is not None


def find_files(
    source: str, is_data: Callable[[str], bool] = is_array_file, folder: str = "", depth: int = 0
) -> list[str]:
    """The files that `source` names, in order. Relative paths start from `folder`, or the working one.

    `is_data` picks a folder's files, and tells a data file from a list of them.
    """
    source = os.path.expanduser(source)
    path = os.path.abspath(os.path.join(folder, source))
    if os.path.isdir(path):
        found = [entry.path for entry in os.scandir(path) if not _is_clutter(entry.name) and not entry.is_dir()]
        if not (found := [file for file in found if is_data(file)]):
            raise DataError(f"{path}: the folder holds no data files. For subfolders, use a glob with `**`.")
        return naturally_sorted(found)
    if os.path.isfile(path):
        return [path] if is_data(path) else _read_list(path, is_data, folder, depth)
    if not glob.has_magic(source):
        raise DataError(f"{path}: there is no such file or folder. Check the path.")
    matches = [match for match in _glob(path) if not _is_clutter(os.path.basename(match))]
    files = [match for match in matches if not os.path.isdir(match)]
    if not matches:
        raise DataError(f"{path}: no file matches this pattern. Check the folder and the pattern.")
    if not files:
        return [file for match in naturally_sorted(matches) for file in find_files(match, is_data)]
    return naturally_sorted([file for file in files if is_data(file)] or files)


def _is_clutter(name: str) -> bool:
    readme = name.lower().startswith("readme") and os.path.splitext(name)[1].lower() not in DATA_SUFFIXES
    return name.startswith(".") or readme


def _glob(pattern: str) -> list[str]:
    # Folders that exist are meant literally, even with brackets in their names.
    root, rest = pattern, ""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        rest = os.path.join(name, rest) if rest else name
    return [os.path.join(root, match) for match in set(glob.glob(rest, root_dir=root, recursive=True))]


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8, or UTF-16 or UTF-32 with a byte-order mark, or UTF-16 without."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    return data.decode("utf-8-sig", "surrogateescape")  # file names may be in any encoding


def _read_list(path: str, is_data: Callable[[str], bool], folder: str, depth: int) -> list[str]:
    if what := lookalike(path):
        raise DataError(f"{path}: it is {what}.")
    foreign = DataError(f"{path}: it is not an HDF5, NPZ or NPY file, nor a text list of files. Check the path.")
    if os.path.getsize(path) > MAX_LIST_BYTES:
        raise foreign
    try:
        with open(path, "rb") as stream:
            text = decode_text(stream.read()).rstrip("\x1a")  # DOS ends a file so
    except UnicodeDecodeError:
        raise foreign from None
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise foreign
    if depth > _MAX_LIST_DEPTH:
        raise DataError(f"{path}: lists of files name each other in a loop. Name data files in it.")
    files = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.strip().lstrip("\ufeff")
        if line and not line.startswith("#"):
            files += find_files(_resolve_line(path, number, line, folder), is_data, folder, depth + 1)
    if not files:
        raise DataError(f"{path}: this list names no files. Put one path on each line.")
    return files


def _resolve_line(list_path: str, number: int, line: str, folder: str) -> str:
    place = f"{list_path}, line {number}"
    bare = re.split(r"\s+#", line)[0]
    quoted = re.fullmatch(r"""["“'‘](.+?)["”'’]\s*(#.*)?""", line)  # noqa: RUF001
    spellings = dict.fromkeys([line, quoted[1] if quoted else bare])
    for spelling in (*spellings, *(spelling.replace("\\", "/") for spelling in spellings)):
        name = os.path.expanduser(spelling)
        options = [os.path.abspath(os.path.join(root, name)) for root in (os.path.dirname(list_path), folder)]
        found = [path for path in options if os.path.exists(path) or (glob.has_magic(name) and _glob(path))]
        if len({os.path.realpath(path) for path in found}) > 1:
            raise DataError(
                f"{place}: {spelling!r} is ambiguous: both {found[0]} and {found[1]} exist. Use an absolute path."
            )
        if found:
            return found[0]
    raise DataError(
        f"{place}: {line[:200]!r} is found neither beside the list nor in the working folder. "
        "A file that is not HDF5, NPZ or NPY is read as a list with one path on each line."
    )
