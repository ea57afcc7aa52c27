"""A folder of images, in subfolders by class or not, as the arrays `image`, `label` and `name`."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from batchloom.errors import DataError, listed
from batchloom.formats.array import Array, Meaning
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.container import Container
from batchloom.formats.members import BYTES, MemberArray, Names, damaged_sample, is_system_folder
from batchloom.formats.saved_scans import scanned_once
from batchloom.formats.texts import Texts, narrowed
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.files import File, Unreadable
from batchloom.storage.listing import list_files
from batchloom.storage.locations import is_folder, join, list_folder
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.store import Store
from batchloom.storage.urls import is_url

# Also those that no decoder of ours may take: a photo must be an error, and not be left out unseen.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_SPLIT_NAME = re.compile(
    r"(.*[\W_\d])?(train(?:ing)?|val(?:id|idation)?|dev|eval|test(?:ing)?)((?:[\W_\d]|set|data).*)?"
)


class _Images(NamedTuple):
    """What a folder holds. The images that lie directly in it come first, and then those of each class."""

    names: Texts
    sizes: np.ndarray  # as they were listed. A file is read whole, whatever its size is by then
    inodes: np.ndarray  # mixed with the numbers of their devices; 0 where there are none
    loose: int  # how many lie directly in it
    classes: list[str]
    counts: Ints  # of each class


class _Subfolder(NamedTuple):
    """Its names are relative to the folder of the source."""

    name: str
    images: list[str]
    sizes: Ints
    inodes: np.ndarray
    folders: list[str]
    lineage: tuple[Hashable, ...]  # the identities of the folders that lead to it, and its own


class ImageFolderContainer(Container):
    """Labels are codes for the names of the subfolders, in the order that torchvision's `ImageFolder` gives them."""

    format = "image folder"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        scan = partial(_images_in, file.path)
        # A local folder's time changes with its entries. A store's folders have none, so those are listed each time.
        self._images = scan() if is_url(file.path) else scanned_once(scan, [file.path], "images")

    def children(self, group: str) -> list[str]:
        if group:
            return []
        return ["image", "label", "name"] if self._images.counts.any() else ["image", "name"]

    def kind(self, path: str) -> str | None:
        if not path:
            return "group"
        return "array" if path in self.children("") else None

    def _array(self, path: str) -> Array:
        images = self._images
        if path == "image":
            return ImageFiles(self.file, path, images)
        if path == "name":
            return Names(self.file, path, images.names)

        self._check_classes()
        labels = InMemoryArray(self.file, path, np.arange(len(images.classes), dtype=np.int64).repeat(images.counts))
        labels.row_names = images.names
        labels.meaning = Meaning(names=tuple(enumerate(images.classes)))
        return labels

    def _check_classes(self) -> None:
        images = self._images
        if images.loose:
            raise Unreadable(
                f"{images.names[0]!r} lies beside the folders of the classes, so it has none ({images.loose} such in "
                "all). Move it into one or out of the way, or leave the label out of `fields`"
            )
        filled = [name for name, count in zip(images.classes, images.counts, strict=True) if count]
        if splits := _splits_among(filled):
            raise Unreadable(
                f"its subfolders {listed(splits)} are splits, not classes. "
                f"Name one of them, as in {join(self.file.path, splits[0])}"
            )

    def _why_no_array(self, path: str) -> str:
        if path == "label":
            return "the folder has no subfolders with images, so no classes. Leave the label out of `fields`"
        return super()._why_no_array(path)


def _splits_among(names: list[str]) -> list[str]:
    """`train2017` and `val2017` are splits, as their names differ in that word alone. A `train` may be a class."""
    alike: dict[tuple[str | None, str | None], list[str]] = {}
    for name in sorted(names, key=lambda name: "train" not in name.lower()):
        if match := _SPLIT_NAME.fullmatch(name.lower()):
            alike.setdefault((match[1], match[3]), []).append(name)
    if list(alike) == [(None, None)] and len(names) == 1:
        return names
    return next((splits for splits in alike.values() if len(splits) > 1), [])


class ImageFiles(MemberArray):
    """The bytes of each image."""

    method = "threads: a file for each row"

    def __init__(self, file: File, name: str, images: _Images) -> None:
        super().__init__(file, name, BYTES, images.names, images.sizes)
        self._inodes = images.inodes

    def path_of(self, row: int) -> str:
        return join(self.file.path, self.row_names[row])

    def file_codes(self) -> Ints:
        """A number for each image, which is the same for all links to its file."""
        if self._inodes.any():
            return self._inodes.view(np.int64)
        folder = self.file.path if is_url(self.file.path) else os.path.realpath(self.file.path)
        return ints([hash(join(folder, name)) for name in self.row_names])

    @classmethod
    def fetch(cls, arrays: Sequence[Self], owners: Ints, rows: Ints, store: Store) -> list[Bytes]:
        wanted = [(arrays[owner], row) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)]
        paths = [array.path_of(row) for array, row in wanted]
        try:
            found = store.read_objects(paths)
        except DataError as error:
            if is_url(paths[0]) or error.file not in paths or os.path.exists(str(error.file)):
                raise
            array, row = wanted[paths.index(error.file)]
            cause = "is a link to a file that is not there. Fetch that file, or remove the link"
            raise damaged_sample(array, array.row_names, row, cause) from None
        files = []
        for (array, row), contents in zip(wanted, found, strict=True):
            if contents is None:
                cause = "was deleted after the folder was listed. Leave files alone during a run"
                raise damaged_sample(array, array.row_names, row, cause)
            files.append(contents.data)
        return files


@cache
def pillow_formats() -> list[str]:
    """Those that are decoded, as far as this build of Pillow has them. Some of its others would run a program."""
    from PIL import Image  # slow to import

    Image.init()
    return [name for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF") if name in Image.OPEN]


def check_no_shared_image(arrays: Iterable[Array], others: Iterable[Array], both: str) -> None:
    """Raise `DataError` if two sets of folders reach one file, by a link or since one lies in another."""
    sides = [{one.file.identity: one for one in side if isinstance(one, ImageFiles)} for side in (arrays, others)]
    folders = [[one for key, one in side.items() if key not in other] for side, other in (sides, sides[::-1])]
    if not all(folders):
        return
    codes = [np.concatenate([one.file_codes() for one in side]) for side in folders]
    shared, *rows = np.intersect1d(codes[0], codes[1], return_indices=True)
    for pair in np.transpose(rows)[shared != 0]:
        path, other_path = map(_path_among, folders, pair)
        if os.path.realpath(path) == os.path.realpath(other_path) or _identity(path) == _identity(other_path):
            alias = "" if path == other_path else f", as {other_path} too"
            raise DataError(
                f"{path}: this file is in both {both}{alias} ({np.count_nonzero(shared)} such in all). "
                "Give each split a folder beside the other's, with no links to the same files.",
                file=path,
            )


def _path_among(folders: list[ImageFiles], row: int) -> str:
    edges = edges_of([len(folder.row_names) for folder in folders])
    (number,) = range_of(edges, ints([row]))
    return folders[number].path_of(row - edges[number])


def holds_images(folder: str) -> bool:
    """Whether an image lies in the folder or below it. The search ends at the first."""
    return _has_image_below(folder, lineage=())


def _has_image_below(folder: str, lineage: tuple[Hashable, ...]) -> bool:
    identity = _identity(folder)
    if identity in lineage:
        return False
    others = []
    for entry in _entries_of(folder):
        if _is_image(os.path.basename(entry)):
            return True
        if not _is_clutter(os.path.basename(entry)):
            others.append(entry)
    return any(_has_image_below(entry, (*lineage, identity)) for entry in others if is_folder(entry))


def _entries_of(folder: str) -> Iterator[str]:
    """A local folder is read only as far as it is iterated."""
    if is_url(folder):
        yield from list_folder(folder)
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


def _images_in(folder: str) -> _Images:
    top = _list(folder, ("", ()))
    below: list[_Subfolder] = []
    level = [top]
    while level:
        pending = [(name, parent.lineage) for parent in level for name in parent.folders]
        level = parallel_map_if_slow(partial(_list, folder), pending)
        below += level

    counts = dict.fromkeys(sorted(top.folders), 0)
    below.sort(key=lambda subfolder: (_class_of(subfolder), subfolder.name))
    for subfolder in below:
        counts[_class_of(subfolder)] += len(subfolder.images)
    return _Images(
        names=Texts.of(list(chain(top.images, *(subfolder.images for subfolder in below)))),
        sizes=narrowed(np.concatenate([subfolder.sizes for subfolder in (top, *below)])),
        inodes=np.concatenate([subfolder.inodes for subfolder in (top, *below)]),
        loose=len(top.images),
        classes=_composed(list(counts)),
        counts=ints(list(counts.values())),
    )


def _composed(names: list[str]) -> list[str]:
    """macOS writes an accent as a character of its own. Such a class is the same as one that was typed elsewhere."""
    composed = [unicodedata.normalize("NFC", name) for name in names]
    return composed if len(set(composed)) == len(names) else names


def _list(folder: str, place: tuple[str, tuple[Hashable, ...]]) -> _Subfolder:
    """One subfolder, by its name and the lineage of its parent."""
    name, lineage = place
    path = join(folder, name) if name else folder
    identity = _identity(path)
    if identity in lineage:
        raise Unreadable(f"{name!r} is a link to a folder that it lies in. Remove the link")

    listing = list_files(path)
    for number in () if is_url(path) else np.flatnonzero(listing.sizes < 0).tolist():
        if "." not in listing.names[number]:  # images on a disk that is not mounted would be left out unseen
            raise Unreadable(f"{listing.path(number)} is a link to a folder that is not there. Mend or remove it")
    numbers = {image: number for number, image in enumerate(listing.names) if _is_image(image)}
    images = sorted(numbers) if name else naturally_sorted(numbers)  # a class is in torchvision's order
    prefix = f"{name}/" if name else ""
    versions = listing.versions[ints([numbers[image] for image in images])]
    return _Subfolder(
        name,
        images=[prefix + image for image in images],
        sizes=versions["size"].copy(),
        inodes=np.where(versions["inode"], versions["inode"] ^ (versions["device"] << 40), 0),
        folders=[prefix + child for child in listing.folders if not _is_clutter(child)],
        lineage=(*lineage, identity),
    )


def _identity(folder: str) -> Hashable:
    """The same for all links to a folder. It also tells a saved scan to depend on that folder's version."""
    return folder if is_url(folder) else File.at(folder).identity


def _class_of(subfolder: _Subfolder) -> str:
    return subfolder.name.partition("/")[0]


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")


def _is_clutter(folder_name: str) -> bool:
    return folder_name.startswith(".") or is_system_folder(folder_name)
