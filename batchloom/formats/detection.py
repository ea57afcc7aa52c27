"""The list of formats, and opening a file or folder with the right one. Content decides, since names prove nothing."""

import contextlib
import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import NamedTuple

from batchloom.errors import DataError, listed
from batchloom.formats import b2nd, npy
from batchloom.formats.array import field_error
from batchloom.formats.arrow import ipc, parquet
from batchloom.formats.arrow.container import ArrowContainer, ParquetContainer, saved_files
from batchloom.formats.container import Container, Folder
from batchloom.formats.hdf5.container import HDF5Container, RemoteHDF5Container
from batchloom.formats.images import IMAGE_SUFFIXES, ImageFolderContainer, holds_images
from batchloom.formats.lookalikes import ZIP_MAGICS, lookalike, text_lookalike
from batchloom.formats.npz import NPZContainer
from batchloom.formats.objects import NamedArrays, ObjectContainer
from batchloom.formats.tar.container import TarContainer, is_tar
from batchloom.formats.zarr.container import ZarrContainer
from batchloom.formats.zarr.keys import MARKERS, is_zipped_store
from batchloom.storage.files import File, Unreadable, note_unknown_files
from batchloom.storage.locations import as_on_disk, is_file, is_folder, join, list_folder, suffix_of
from batchloom.storage.metadata_cache import shared_metadata_cache
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.paths import IMAGE_LABELS, FileSearch, KnownFormats, data_and_namesakes, numbers_alike
from batchloom.storage.store import Store, peek
from batchloom.storage.urls import Url

_HEAD_BYTES = 32  # no magic may be longer
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MIN_USER_BLOCK_BYTES = 512
_ZIP_HEAD_BYTES = 1024  # where the name of an archive's first member is looked for


class FileFormat(NamedTuple):
    """How to recognise the files or folders of a format, and how to open them.

    Attributes:
        magics: A file starts with one of these.
        open: Usually the `Container` subclass itself. For a folder it gets a `Folder`.
        suffixes: A file with one counts as data without a look at its first bytes.
        claims: A closer look at a file that has one of the magics. Without magics, at one that no format's match.
        markers: A folder that has a file with one of these names is of this format. It is never listed.
        claims_folder: A look at a folder that holds no other data.
        rank: Of the data in one folder or glob, only the lowest rank counts. The rest must pass for side files.
    """

    magics: tuple[bytes, ...]
    open: Callable[[File], Container]
    suffixes: tuple[str, ...] = ()
    claims: Callable[[str], bool] | None = None
    markers: tuple[str, ...] = ()
    claims_folder: Callable[[str], bool] | None = None
    rank: int = 0


def _open_hdf5(file: File) -> Container:
    return RemoteHDF5Container(file) if file.remote else HDF5Container(file)


# By `Container.format`. A new format needs only its line here: its files are then found in folders and globs, whatever
# their suffix.
FORMATS = {
    "HDF5": FileFormat((_HDF5_MAGIC,), _open_hdf5, (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat")),
    "NPZ": FileFormat(ZIP_MAGICS, NPZContainer, (".npz",)),
    "NPY": FileFormat((npy.MAGIC,), npy.NPYContainer, (".npy",)),
    "Zarr": FileFormat((b"PK\3\4",), ZarrContainer, (".zarr",), is_zipped_store, MARKERS, rank=1),
    "tar": FileFormat((), TarContainer, (".tar",), claims=is_tar, rank=2),
    "image folder": FileFormat((), ImageFolderContainer, claims_folder=holds_images),
    "Blosc2": FileFormat((b2nd.MAGIC,), b2nd.Blosc2Container, (".b2nd",), rank=1),
    "Parquet": FileFormat((parquet.MAGIC,), ParquetContainer, (".parquet",), rank=3),
    "Arrow": FileFormat((ipc.FILE_MAGIC, ipc.STREAM_MAGIC), ArrowContainer, (".arrow",), ipc.is_ipc, rank=3),
}
DATA_SUFFIXES = frozenset(suffix for file_format in FORMATS.values() for suffix in file_format.suffixes)


def container_of(path: str) -> Container:
    """Open a file with the reader of its format, or raise `DataError`. The caller closes the container."""
    if isinstance(path, NamedArrays):
        note_unknown_files()
        return ObjectContainer(path)
    if is_folder(path):
        note_unknown_files()  # a folder has no version by which a saved scan could tell a change
        return _open(path, Folder.of(path))
    file = File.at(path)
    _kept = shared_metadata_cache(file)  # so that the container finds the first bytes still cached
    return _open(path, file)


def format_of(path: str) -> str | None:
    """The key in `FORMATS` of a file or folder, or None if it has none of these formats."""
    if is_folder(path):
        return _format_by_marker(path) or _format_that_claims(path)
    if not isinstance(path, Url):
        return _format_by_magic(path) or _format_after_user_block(path)

    file = File.at(path)
    with Store() as store:
        store.cache_metadata(file)
        name = _format_by_magic(path)
        if name is not None:
            return name
        powers_of_two = [2**power for power in range(file.size.bit_length())]
        store.prefetch_metadata(file, [(offset, _HEAD_BYTES) for offset in powers_of_two])
        return _format_after_user_block(path)


def _format_names() -> str:
    """All formats as a message names them, such as "HDF5, NPZ or NPY"."""
    *others, last = FORMATS
    return f"{', '.join(others)} or {last}"


def is_array_file(path: str) -> bool:
    """Whether its suffix or its first bytes say so. ZIP archives such as checkpoints and spreadsheets do not count."""
    if suffix_of(path) in DATA_SUFFIXES:
        return True
    name = format_of(path)
    if name == "NPZ":
        return b".npy" in peek(path, 0, _ZIP_HEAD_BYTES)
    return name is not None


def find_files(
    source: str, is_data: Callable[[str], bool] = is_array_file, folder: str = "", ranked: bool = False, table: str = ""
) -> list[str]:
    """The data that a path, URL, folder, glob or list file names, in order. See `FileSearch`, and `FileFormat.rank`.

    `table` is a file that is known to be no shard.
    """
    formats = KnownFormats(
        names=_format_names(),
        suffixes=DATA_SUFFIXES,
        describe=lookalike,
        describe_text=text_lookalike,
        in_marked=_in_marked,
        choose=partial(_of_lowest_rank, table=table) if ranked else lambda files, _: files,
        claims_folder=lambda path: ranked and _format_that_claims(path) is not None,
        member_suffixes=IMAGE_SUFFIXES if ranked else (),
    )
    return FileSearch(is_data, formats, folder).find(source)


def _in_marked(folder: str) -> list[str]:
    return [folder] if _format_by_marker(folder) else saved_files(folder)


def _of_lowest_rank(files: list[str], folders: list[str], table: str) -> list[str]:
    table_name = os.path.basename(table)
    paths = [path for path in files if os.path.basename(path) != table_name] + _stores_among(folders)
    rank_of = {suffix: _rank(path) for suffix, path in {suffix_of(path): path for path in paths}.items()}
    lowest = min((rank for rank in rank_of.values() if rank is not None), default=None)
    is_chosen = [rank_of[suffix_of(path)] in (lowest, None) for path in paths]  # opening says what an unknown one is
    chosen = list(compress(paths, is_chosen))
    if len(chosen) < len(paths):
        _check_side_files(chosen, [path for path, is_read in zip(paths, is_chosen, strict=True) if not is_read])
    if files and (logs := [folder for folder in folders if folder.rstrip("/").endswith("_delta_log")]):
        raise DataError(
            f"{logs[0]}: the files of a Delta table may hold rows that were deleted or replaced. "
            "Give the list that `DeltaTable.file_uris()` returns, or export the table."
        )
    is_stray = len(chosen) == 1 and os.path.basename(chosen[0]) != IMAGE_LABELS
    if is_stray and len(folders) > 1 and _has_images_at_top(folders[0]) and _has_images_at_top(folders[-1]):
        warnings.warn(f"The images beside {chosen[0]} are not read. To read them instead, move it away.", stacklevel=1)
    return chosen


def _has_images_at_top(folder: str) -> bool:
    with contextlib.suppress(DataError):
        return any(path.lower().endswith(IMAGE_SUFFIXES) for path in list_folder(folder))
    return False


def _check_side_files(chosen: list[str], others: list[str]) -> None:
    """Refuse those that look like shards too. One with the stem of a chosen file is a copy or a description of it."""
    stems = set(map(_stem, chosen))
    others = [path for path in others if _stem(path) not in stems]
    patterns = set(map(numbers_alike, stems))
    are_few = len(others) <= len(chosen)
    shards = [path for path in others if not are_few or numbers_alike(_stem(path)) in patterns]
    remedy = "Choose one format by a glob, or list a glob for each."
    if shards:
        raise DataError(f"{shards[0]}: it lies beside {chosen[0]}, which has another format. {remedy}", file=shards[0])
    if others:
        warnings.warn(f"Not read, as {chosen[0]} has another format: {listed(others)}. {remedy}", stacklevel=1)


def _stem(path: str) -> str:
    return os.path.splitext(as_on_disk(path).rstrip("/"))[0]


def _stores_among(folders: list[str]) -> list[str]:
    """Those with markers, and those named like them: a damaged store must be an error, and not be skipped."""
    likely = folders[:1] + [folder for folder in folders if _format_by_suffix(folder)]
    if not any(map(_format_by_marker, likely)):  # each look is several requests, and classes of images are many
        return []
    are_marked = parallel_map_if_slow(_format_by_marker, folders)
    return data_and_namesakes(folders, list(map(bool, are_marked)))


def _rank(path: str) -> int | None:
    name = _format_by_suffix(path) or format_of(path)
    return None if name is None else FORMATS[name].rank


def _open(path: str, file: File) -> Container:
    name = format_of(path)
    if name is None:
        raise DataError(f"{path}: it is {_describe_unknown(path)}.")
    if not getattr(FORMATS[name].open, "__module__", "").startswith("batchloom."):
        note_unknown_files()  # a saved scan would not notice a change to the code of a user's own format
    try:
        return FORMATS[name].open(file)
    except Unreadable as error:
        raise field_error(path, "", error) from error


def _describe_unknown(path: str) -> str:
    if is_folder(path):
        return "a folder with no metadata of a format that can be read. Copy or write it again"
    description = lookalike(path)
    if description is not None:
        return description
    return f"not an {_format_names()} file. Copy it again, or convert it to one of those"


def _format_by_magic(path: str) -> str | None:
    head = peek(path, 0, _HEAD_BYTES)
    names = [name for name, known in FORMATS.items() if head.startswith(known.magics)]
    if len(names) > 1 and (named := _format_by_suffix(path)) in names:
        return named
    names = names or [name for name, known in FORMATS.items() if known.claims and not known.magics]
    for name in sorted(names, key=lambda name: FORMATS[name].claims is None):
        claims = FORMATS[name].claims
        if claims is None or claims(path):
            return name
    return None


def _format_by_suffix(path: str) -> str | None:
    suffix = suffix_of(path)
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), None)


def _format_by_marker(folder: str) -> str | None:
    for name, known in FORMATS.items():
        if any(is_file(join(folder, marker)) for marker in known.markers):
            return name
        if known.markers and suffix_of(folder) in known.suffixes and is_folder(folder):
            return name  # its arrays are no shards to join, though some writers leave out the group's metadata
    return None


def _format_that_claims(folder: str) -> str | None:
    return next((name for name, known in FORMATS.items() if known.claims_folder and known.claims_folder(folder)), None)


def _format_after_user_block(path: str) -> str | None:
    """An HDF5 file may start with a user block of other bytes, whose size is a power of two."""
    offset = _MIN_USER_BLOCK_BYTES
    while head := peek(path, offset, _HEAD_BYTES):
        if head.startswith(_HDF5_MAGIC):
            return "HDF5"
        offset *= 2
    return None
