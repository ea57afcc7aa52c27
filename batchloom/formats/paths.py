"""From a path, folder, glob or list file to the data files that it names."""

import codecs
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress, islice, takewhile

from batchloom.errors import DataError
from batchloom.formats.detection import format_of, holds_arrays, lookalike
from batchloom.io.files import info_at
from batchloom.io.listing import has_wildcard, listed_in, matches_of
from batchloom.io.locations import located, size_of, suffix_of
from batchloom.io.overlap import overlapped, overlapped_if_slow
from batchloom.io.requests import Missing
from batchloom.io.store import peek
from batchloom.io.urls import Url, is_url, is_web
from batchloom.sampling.frozen import naturally_sorted
from batchloom.sizes import MIB

DATA_SUFFIXES = frozenset({".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat", ".npz", ".npy"})
MAX_LIST_BYTES = 256 * MIB
_MAX_LIST_DEPTH = 8
_MAX_LINE = 2**16
_INVISIBLE = "\ufeff\u200b\u202a\u202c"  # marks that come along when paths are pasted
_QUOTES = "\"'"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def is_array_file(path: str) -> bool:
    return suffix_of(path) in DATA_SUFFIXES or holds_arrays(path)


def find_files(
    source: str, is_data: Callable[[str], bool] = is_array_file, folder: str = "", depth: int = 0
) -> list[str]:
    """The files that `source` names, in order. Relative paths start from `folder`, or the working one.

    `is_data` picks a folder's files, and tells a data file from a list of them.
    """
    path = located(source, folder)
    if isinstance(path, Url):
        return _find_remote(path, is_data, depth)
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


def _find_remote(url: Url, is_data: Callable[[str], bool], depth: int) -> list[str]:
    """The same rules as for a disk, so that the same files come in the same order."""
    if not has_wildcard(url):
        if not (url.endswith("/") or info_at(url).is_folder):
            return [url] if is_data(url) else _read_list(url, is_data, "", depth)
        found = _remote_data_among(listed_in(url), is_data)
        if not found:
            raise DataError(f"{url}: the folder holds no data files. For subfolders, use a glob with `**`.")
        return found
    matches = [match for match in matches_of(url) if not _is_clutter(os.path.basename(match.path))]
    if not matches:
        raise DataError(f"{url}: no file matches this pattern. Check the folder and the pattern.")
    files = _remote_data_among(matches, is_data)
    if files:
        return files
    inner = _in_order(list(filter(_is_folder, matches)) or matches)  # folders, or else lists
    return [file for match in inner for file in _find_named(match, is_data, depth + 1)]


def _find_named(url: Url, is_data: Callable[[str], bool], depth: int) -> list[str]:
    """For a URL from a listing, where brackets are no pattern."""
    if _is_folder(url):
        return _remote_data_among(listed_in(url), is_data) or _find_remote(url, is_data, depth)
    return _read_list(url, is_data, "", depth)


def _is_folder(url: Url) -> bool:
    return url.known is not None and url.known.is_folder


def _in_order(urls: list[Url]) -> list[Url]:
    by_path = {url.path: url for url in urls}
    return [by_path[path] for path in naturally_sorted(by_path)]


def _remote_data_among(urls: list[Url], is_data: Callable[[str], bool]) -> list[str]:
    files = _in_order([url for url in urls if not (_is_folder(url) or _is_clutter(os.path.basename(url.path)))])
    return _with_their_families([*files], list(overlapped(is_data, files)))


def _data_among(paths: list[str], is_data: Callable[[str], bool]) -> list[str]:
    def verdict(path: str) -> bool | None:
        return is_data(path) if os.path.isfile(path) or not os.path.exists(path) else None  # broken links too

    verdicts = overlapped_if_slow(verdict, paths)
    files = [path for path, found in zip(paths, verdicts, strict=True) if found is not None]
    return _with_their_families(files, [found for found in verdicts if found is not None])


def _with_their_families(files: list[str], are_data: list[bool]) -> list[str]:
    """The data files, and those named like them: a damaged shard must be an error, not be passed over."""
    known = set(compress(files, are_data))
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
    size = size_of(path)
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
    lines = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if len(line) > _MAX_LINE:
            raise foreign
        line = line.strip().strip(_INVISIBLE).strip()
        if line and not line.startswith("#"):
            lines.append((number, line))

    def files_on(numbered: tuple[int, str]) -> list[str]:
        if isinstance(path, Url) or is_url(numbered[1].lstrip(_QUOTES)):
            return _remote_files_on(path, *numbered, is_data, depth + 1)
        names = _resolve_line(path, *numbered, folder)
        return [file for name in names for file in find_files(name, is_data, folder, depth + 1)]

    # Only the outermost list gets threads, or lists that name each other would multiply them.
    found = map(files_on, lines) if depth else overlapped_if_slow(files_on, lines)
    files = [file for on_line in found for file in on_line]
    if not files:
        raise DataError(f"{path}: this list names no files. Put one path on each line.")
    return files


def _remote_files_on(list_path: str, number: int, line: str, is_data: Callable[[str], bool], depth: int) -> list[str]:
    """A line that is a URL, or any line of a remote list: there, names start beside the list."""
    name = re.split(r"(?<=\s)#", line)[0].strip().strip(_QUOTES)
    if not isinstance(list_path, Url):
        return find_files(name, is_data, depth=depth)
    url = Url(name, list_path.settings) if is_url(name) else list_path.parent.child(name.replace("\\", "/"))
    if url.origin != list_path.origin and (is_web(url) or url.partition(":")[0] != list_path.partition(":")[0]):
        url = Url(name, replace(url.settings, storage_options={}))  # a list must not send our login elsewhere
    try:
        return _find_remote(url, is_data, depth)
    except Missing as error:
        raise DataError(f"{list_path}, line {number}: {error}", file=error.file) from None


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
