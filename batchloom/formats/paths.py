"""From a path, folder, glob or list file to the data files that it names."""

import codecs
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from batchloom.errors import DataError
from batchloom.formats.detection import format_of, holds_arrays, lookalike
from batchloom.io.store import peek
from batchloom.sampling.frozen import naturally_sorted
from batchloom.sizes import MIB

DATA_SUFFIXES = frozenset({".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".npz", ".npy"})
MAX_LIST_BYTES = 256 * MIB
_MAX_LIST_DEPTH = 8
_MAX_LINE = 2**16
_INVISIBLE = "\ufeff\u200b\u202a\u202c"  # marks that come along when paths are pasted
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def is_array_file(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in DATA_SUFFIXES or holds_arrays(path)


def find_files(
    source: str, is_data: Callable[[str], bool] = is_array_file, folder: str = "", depth: int = 0
) -> list[str]:
    """The files that `source` names, in order. Relative paths start from `folder`, or the working one.

    `is_data` picks a folder's files, and tells a data file from a list of them.
    """
    source = os.path.expanduser(source)
    path = os.path.abspath(os.path.join(folder, source))
    if os.path.isdir(path):
        try:
            names = os.listdir(path)
        except OSError as error:
            raise DataError(f"{path}: cannot be opened: {error.strerror}. Check the folder.") from None
        if not (found := _data_among([os.path.join(path, name) for name in names if not _is_clutter(name)], is_data)):
            raise DataError(f"{path}: the folder holds no data files. For subfolders, use a glob with `**`.")
        return naturally_sorted(found)
    if os.path.isfile(path):
        return [path] if is_data(path) else _read_list(path, is_data, folder, depth)
    if not glob.has_magic(source):
        raise DataError(f"{path}: there is no such file or folder. Check the path.")
    matches = [match for match in _glob(path) if not _is_clutter(os.path.basename(match))]
    if not matches:
        raise DataError(f"{path}: no file matches this pattern. Check the folder and the pattern.")
    if files := _data_among(matches, is_data):
        return naturally_sorted(files)
    inner = naturally_sorted(list(filter(os.path.isdir, matches)) or matches)  # folders, or else lists
    return [file for match in inner for file in find_files(match, is_data, folder, depth + 1)]


def _data_among(paths: list[str], is_data: Callable[[str], bool]) -> list[str]:
    """The data files, and those named like them: a damaged shard must be an error, not be passed over."""
    files = [path for path in paths if os.path.isfile(path) or not os.path.exists(path)]  # broken links too
    known = set(filter(is_data, files))
    if len(known) == len(files):
        return files
    families = set(map(_family, known))
    return [path for path in files if path in known or _family(path) in families]


def _family(path: str) -> str:
    """The suffix, or where there is none the name, whatever its numbers."""
    name = re.sub(r"\d+", "0", os.path.basename(path).lower())
    return os.path.splitext(name)[1] or name


def _is_clutter(name: str) -> bool:
    readme = name.lower().startswith("readme") and os.path.splitext(name)[1].lower() not in DATA_SUFFIXES
    return name.startswith(".") or readme


def _glob(pattern: str) -> list[str]:
    # Folders that exist are meant literally, even with brackets in their names.
    root, rest = pattern, ""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        rest = os.path.join(name, rest) if rest else name
    # Where brackets match nothing as a set of characters, they may be part of the names.
    matches = glob.glob(rest, root_dir=root, recursive=True) or glob.glob(
        rest.replace("[", "[[]"), root_dir=root, recursive=True
    )
    return [os.path.join(root, match) for match in set(matches)]


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8, or UTF-16 or UTF-32 with a byte-order mark, or UTF-16 without."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    return data.decode("utf-8-sig", "surrogateescape")  # file names may be in any encoding


def _read_list(path: str, is_data: Callable[[str], bool], folder: str, depth: int) -> list[str]:
    if what := "a ZIP archive with no NPY arrays. Unpack it" if format_of(path) == "NPZ" else lookalike(path):
        raise DataError(f"{path}: it is {what}.")
    foreign = DataError(f"{path}: it is not an HDF5, NPZ or NPY file, nor a text list of files. Check the path.")
    size = os.path.getsize(path)
    if size > MAX_LIST_BYTES:
        raise foreign
    try:
        text = decode_text(peek(path, 0, size)).rstrip("\x1a")  # DOS ends a file so
    except UnicodeDecodeError:
        raise foreign from None
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise foreign
    if depth > _MAX_LIST_DEPTH:
        raise DataError(f"{path}: lists of files name each other in a loop. Name data files in it.")
    files = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if len(line) > _MAX_LINE:
            raise foreign
        line = line.strip().strip(_INVISIBLE).strip()
        if line and not line.startswith("#"):
            for named in _resolve_line(path, number, line, folder):
                files += find_files(named, is_data, folder, depth + 1)
    if not files:
        raise DataError(f"{path}: this list names no files. Put one path on each line.")
    return files


def _resolve_line(list_path: str, number: int, line: str, folder: str) -> list[str]:
    place, beside = f"{list_path}, line {number}", os.path.dirname(list_path)
    bare = re.split(r"(?<=\s)#", line)[0].strip()
    quoted = re.fullmatch(r"""["“'‘](.+?)["”'’]\s*(#.*)?""", line)  # noqa: RUF001
    # A name may hold a `#` too, so the longest reading that exists wins.
    uncommented = [line[: mark.start()].rstrip() for mark in islice(re.finditer(r"(?<=\s)#", line), 8)]
    for name in (line, quoted[1]) if quoted else (line, *reversed(uncommented)):
        if found := _resolve(name, place, beside, folder):
            return [found]
    # Caffe splits on any white space.
    several = list(takewhile(bool, (_resolve(name, place, beside, folder) for name in bare.split())))
    if len(several) == len(bare.split()) and all(map(os.path.isfile, several)):
        return several
    hint = "A file that is not HDF5, NPZ or NPY is read as a list with one path on each line"
    if os.path.isfile(os.path.join(beside, os.path.basename(bare))):
        hint = "A file of that name lies beside the list: run from where the list's paths start, or name the files"
    raise DataError(f"{place}: {line[:200]!r} is found neither beside the list nor in the working folder. {hint}.")


def _resolve(name: str, place: str, beside: str, folder: str) -> str:
    """The path that a name in a list stands for, or an empty string."""
    for spelling in dict.fromkeys(_spellings(name)):
        expanded = os.path.expanduser(spelling)
        options = [os.path.abspath(os.path.join(root, expanded)) for root in (beside, folder)]
        found = [path for path in options if os.path.exists(path) or (glob.has_magic(expanded) and _glob(path))]
        if len({os.path.realpath(path) for path in found}) > 1:
            raise DataError(
                f"{place}: {spelling!r} is ambiguous: both {found[0]} and {found[1]} exist. Use an absolute path."
            )
        if found:
            return found[0]
    return ""


def _spellings(name: str) -> Iterator[str]:
    """The name as written, then as Windows or macOS may have meant it."""
    yield name
    name = name.replace("\\", "/")
    yield name
    yield os.fsdecode(name.encode("utf-8", "surrogateescape"))  # where the locale is not UTF-8
    if re.search("[\udc80-\udcff]", name):  # bytes that are not UTF-8
        name = name.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
    yield from (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
