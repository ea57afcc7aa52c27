"""A folder of images, in subfolders by class or not, as the arrays `image`, `label` and `name`."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from batchloom.errors import listed
from batchloom.formats.array import Array, Meaning
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.container import Container
from batchloom.formats.members import BYTES, MemberArray, Names, damaged_sample
from batchloom.formats.saved_scans import scanned_once
from batchloom.formats.texts import Texts, narrowed
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, ints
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
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__", "lost+found")  # folders that systems leave among the users' own
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class _Images(NamedTuple):
    """What a folder holds. The images that lie directly in it come first, and then those of each class."""

    names: Texts
    sizes: np.ndarray  # as they were listed. A file is read whole, whatever its size is by then
    loose: int  # how many lie directly in it
    classes: list[str]
    counts: Ints  # of each class


class _Subfolder(NamedTuple):
    """Its names are relative to the folder of the source."""

    name: str
    images: list[str]
    sizes: Ints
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
            return ImageFiles(self.file, path, BYTES, images.names, images.sizes)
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
        if _SPLIT_NAMES.issuperset(map(str.lower, filled)):
            raise Unreadable(
                f"its subfolders {listed(filled)} are splits, not classes. "
                f"Name one of them, as in {join(self.file.path, filled[0])}"
            )

    def _why_no_array(self, path: str) -> str:
        if path == "label":
            return "the folder has no subfolders with images, so no classes. Leave the label out of `fields`"
        return super()._why_no_array(path)


class ImageFiles(MemberArray):
    """The bytes of each image."""

    method = "threads: a file for each row"

    @classmethod
    def fetch(cls, arrays: Sequence[Self], owners: Ints, rows: Ints, store: Store) -> list[Bytes]:
        wanted = [(arrays[owner], row) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)]
        found = store.read_objects([join(array.file.path, array.row_names[row]) for array, row in wanted])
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


def image_folders(arrays_by_field: Iterable[Iterable[Array]]) -> set[str]:
    """The folders whose images are among these arrays, without links and with a separator at the end."""
    paths = {array.file.path for array in chain(*arrays_by_field) if isinstance(array, ImageFiles)}
    return {f"{path.rstrip('/')}/" if is_url(path) else os.path.join(os.path.realpath(path), "") for path in paths}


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
        loose=len(top.images),
        classes=list(counts),
        counts=ints(list(counts.values())),
    )


def _list(folder: str, place: tuple[str, tuple[Hashable, ...]]) -> _Subfolder:
    """One subfolder, by its name and the lineage of its parent."""
    name, lineage = place
    path = join(folder, name) if name else folder
    identity = _identity(path)
    if identity in lineage:
        raise Unreadable(f"{name!r} is a link to a folder that it lies in. Remove the link")

    listing = list_files(path)
    numbers = {image: number for number, image in enumerate(listing.names) if _is_image(image)}
    images = sorted(numbers) if name else naturally_sorted(numbers)  # a class is in torchvision's order
    prefix = f"{name}/" if name else ""
    return _Subfolder(
        name,
        images=[prefix + image for image in images],
        sizes=listing.sizes[ints([numbers[image] for image in images])],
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
    return folder_name.startswith(".") or folder_name in _CLUTTER
