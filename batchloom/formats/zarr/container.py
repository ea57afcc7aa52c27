"""The groups and arrays of a store."""

import contextlib
import json
import posixpath
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container, Folder, column_of
from batchloom.formats.zarr.array import ZarrArray
from batchloom.formats.zarr.keys import FolderKeys, Keys, ZipKeys
from batchloom.formats.zarr.metadata import Document, check_extensions, layout_of
from batchloom.storage.failures import AccessDenied
from batchloom.storage.files import File, Unreadable, note_unknown_files
from batchloom.storage.parallel import parallel_map

_DEFAULT_NAME = "data"  # of a bare array
_KIND_BY_KEY = {".zarray": "array", ".zgroup": "group"}


class _Node(NamedTuple):
    kind: str
    document: Document
    file: File  # that holds the document


class ZarrContainer(Container):
    """A store whose root is a group, or an array that answers to any name.

    Consolidated metadata may be outdated. So it only gives the names in a group, where listing them takes requests.
    """

    format = "Zarr"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        note_unknown_files()  # the conventions read chunks, whose versions no saved scan has
        self._nodes: dict[str, _Node | None] = {}
        self._attributes: dict[str, Document] = {}
        self._node_keys = ["zarr.json", *_KIND_BY_KEY]
        try:
            self._keys: Keys = FolderKeys(file) if isinstance(file, Folder) else ZipKeys(file, self.store)
            root = self._node("")
            if root is None and not any(map(self._node, self._keys.names_in(""))):
                raise Unreadable("it has no zarr.json, .zgroup or .zarray. Copy it again, with its hidden files")
        except BaseException:
            self.close()
            raise
        self.has_one_array = root is not None and root.kind == "array"
        self._version = 2 if root is None else root.document.get("zarr_format")
        if root is not None:
            self._node_keys = ["zarr.json"] if self._version == 3 else list(_KIND_BY_KEY)

    def children(self, group: str) -> list[str]:
        if self.has_one_array:
            return [] if group else [_DEFAULT_NAME]
        group = group.strip("/")
        if self.kind(group) != "group":
            return []
        names = self._consolidated_names(group) if self.file.distant else None
        if names is None:
            names = self._keys.names_in(group)
        paths = {name: posixpath.join(group, name) for name in sorted(names)}
        if self.file.distant:
            list(parallel_map(self._node, paths.values()))
        return [name for name, path in paths.items() if self._node(path) is not None]

    def kind(self, path: str) -> str | None:
        path = path.strip("/")
        if not path or self.has_one_array:
            return "array" if path else "group"
        node = self._node(path)
        return None if node is None else node.kind

    def attributes(self, path: str) -> Document:
        path = self._stored_path(path)
        if path not in self._attributes:
            node = self._node(path)
            attributes = None if node is None else node.document.get("attributes")
            if node is not None and node.document["zarr_format"] == 2:
                attributes, _ = self._document(posixpath.join(path, ".zattrs"))
            self._attributes[path] = attributes if isinstance(attributes, dict) else {}
        return self._attributes[path]

    def document(self, path: str) -> Document:
        """The metadata of an array or a group, as it is stored."""
        node = self._node(self._stored_path(path))
        return {} if node is None else node.document

    def array(self, path: str) -> Array:
        if not self.has_one_array:
            return super().array(path)
        array = super().array(path.strip("/") or _DEFAULT_NAME)
        _, _, column = path.partition(".")
        return column_of(array, column) if column and array.dtype.names else array

    def _array(self, path: str) -> Array:
        stored_path = self._stored_path(path)
        node = self._node(stored_path)
        assert node is not None
        layout = layout_of(node.document, is_by_netcdf=lambda: "_NCProperties" in self.attributes(""))
        return ZarrArray(self._keys, stored_path, path, layout, node.file)

    def _stored_path(self, path: str) -> str:
        return "" if self.has_one_array else path.strip("/")

    def _node(self, path: str) -> _Node | None:
        if path not in self._nodes:
            is_key = not path or not {"", ".", ".."} & set(path.split("/"))
            self._nodes[path] = self._read_node(path) if is_key and "\0" not in path else None
        return self._nodes[path]

    def _read_node(self, path: str) -> _Node | None:
        for key in self._node_keys:
            document, file = self._document(posixpath.join(path, key))
            if document is None:
                continue
            kind = _KIND_BY_KEY.get(key) or document.get("node_type")
            if kind not in ("array", "group") or document.get("zarr_format") != (2 if key in _KIND_BY_KEY else 3):
                raise field_error(self.file.path, path, f"its {key} is not of Zarr 2 or 3. Restore or write it again")
            if kind == "group" and key not in _KIND_BY_KEY:
                with self._naming(path):
                    check_extensions(document)
            return _Node(kind, document, file)
        return None

    def _document(self, key: str) -> tuple[Document | None, File]:
        with self._naming(posixpath.dirname(key)):
            try:
                [stored] = self._keys.get([key], self.store)
            except AccessDenied:
                if not self._denies_absent_keys:
                    raise
                stored = None
            if stored is None:
                return None, self.file
            try:
                document = json.loads(stored.data.tobytes())
                if not isinstance(document, dict):
                    raise ValueError("it is no JSON object")
            except (ValueError, RecursionError) as error:
                raise Unreadable(f"{key!r} is damaged ({error!s:.200}). Restore or write it again") from error
            return document, stored.source if isinstance(stored.source, File) else self.file

    @cached_property
    def _denies_absent_keys(self) -> bool:
        """As S3 does to a login that may not list. Metadata is looked for under several keys, and not all exist."""
        try:
            self._keys.get([".absent"], self.store)
        except AccessDenied:
            return True
        return False

    @contextlib.contextmanager
    def _naming(self, path: str) -> Iterator[None]:
        try:
            yield
        except (Unreadable, OSError) as error:
            raise field_error(self.file.path, path, error) from error

    def _consolidated_names(self, group: str) -> list[str] | None:
        """None if the store has no consolidated metadata."""
        if self._consolidated_paths is None:
            return None
        return [name for parent, name in map(posixpath.split, self._consolidated_paths) if parent == group and name]

    @cached_property
    def _consolidated_paths(self) -> Iterable[str] | None:
        is_v3 = self._version == 3
        consolidated = self.document("").get("consolidated_metadata") if is_v3 else self._document(".zmetadata")[0]
        entries = consolidated.get("metadata") if isinstance(consolidated, dict) else None
        if not isinstance(entries, dict):
            return None
        return list(entries) if is_v3 else set(map(posixpath.dirname, entries))
