"""The columns of a Parquet or Arrow file by name, and what Hugging Face's `datasets` says of them."""

import contextlib
import importlib.util
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from batchloom.errors import DataError, listed
from batchloom.formats.array import Array, Meaning
from batchloom.formats.arrow import columns
from batchloom.formats.arrow.groups import Leaf, LeafSizes, RowGroups, Undecodable
from batchloom.formats.arrow.ipc import open_ipc
from batchloom.formats.arrow.parquet import open_parquet
from batchloom.formats.container import Container
from batchloom.formats.dtypes import is_text
from batchloom.storage.files import File, Unreadable
from batchloom.storage.locations import is_file, join, size_of
from batchloom.storage.store import Store, peek

# The shape of lists depends on these, and so do orders: they may not change.
_PROBED_VALUES = 2**20  # of a column whose lists may have one length
_PROBED_ROWS = 32  # at least, of nested lists: upright and level images have as many values

_MOST_JSON_BYTES = 2**26
_SPLITS = {"train": "train", "validation": "val", "valid": "val", "val": "val", "dev": "val", "test": "test"}


class _ArrowColumn(NamedTuple):
    leaf: Leaf
    widths: tuple[int | None, ...]  # for each depth of lists, the length that their type fixes
    element: Any  # a `pyarrow.DataType`


class ArrowContainer(Container):
    """An Arrow file or stream. Its arrays are its columns, with dots before the members of nested ones."""

    format = "Arrow"
    _open: Callable[[File, Store], tuple[RowGroups, Any]] = staticmethod(open_ipc)

    def __init__(self, file: File) -> None:
        if importlib.util.find_spec("pyarrow") is None:
            raise Unreadable(f"reading {self.format} needs batchloom's `parquet` extra. Run `pip install pyarrow`")
        super().__init__(file)
        try:
            with self._readable():
                self._groups, schema = self._open(file, self.store)
                found = [(".".join(column.leaf.names), column) for column in _columns_of(schema)]
        except BaseException:
            self.close()
            raise
        self._columns = dict(found)
        self._repeated = {name for name, column in found if self._columns[name] is not column}
        self._features = _features_of(schema)

        # Hugging Face stores a file as its `bytes` and a `path`, which is mostly null. pandas stores its row numbers.
        files = [name.removesuffix(".bytes") for name in self._columns if name.endswith(".bytes")]
        files = [name for name in files if f"{name}.path" in self._columns]
        unlisted = {f"{name}.path" for name in files}
        self._listed = [name for name in self._columns if name not in unlisted and "__index_level_" not in name]
        self._columns = {name: self._columns[f"{name}.bytes"] for name in files} | self._columns

    def children(self, group: str) -> list[str]:
        return [] if group else self._listed

    def kind(self, path: str) -> str | None:
        if not path:
            return "group"
        return "array" if path in self._columns else None

    def array(self, path: str) -> Array:
        array = super().array(path)
        names = _class_names(self._features, self._columns[path].leaf)
        if names is not None and "int" in str(self._columns[path].element):
            array.meaning = Meaning(names=tuple(enumerate(names)))
        return array

    def flat(self, path: str) -> columns.FlatValues:
        """The numbers of a column of lists, end to end."""
        lengths = self.lengths(path)
        leaf, _, element = self._columns[path]
        with lengths.naming_errors(), self._readable():
            sizes = self._groups.sizes(leaf, self.store)
            return columns.FlatValues(self._groups, leaf, _dtype_of(element), sizes, self.store)

    def lengths(self, path: str) -> Array:
        """How many numbers each row of a column of lists has."""
        if path not in self._columns:
            self.array(path)  # it raises
        leaf, widths, element = self._columns[path]
        lengths = columns.ListLengths(self._groups, leaf)
        with lengths.naming_errors():
            if len(widths) != 1 or columns.is_bytes(element) or _dtype_of(element).kind not in "biuf":
                raise Unreadable(f"its rows are not lists of numbers. The file has {listed(self._listed)}")
        return lengths

    def least(self, path: str) -> Any:
        """The least value in a column, if the metadata says. Otherwise None."""
        with self.lengths(path).naming_errors(), self._readable():
            return self._groups.least(self._columns[path].leaf, self.store)

    def _array(self, path: str) -> Array:
        leaf, widths, element = self._columns[path]
        groups = self._groups
        if path in self._repeated:
            raise Unreadable("several columns have this name. Rename them, or leave it out of `fields`")
        if str(element) == "null" and not groups.edges[-1]:  # as pandas writes a shard without rows
            return columns.DenseColumn(groups, leaf, (), np.dtype(bool), content_bytes=0)
        dtype = _dtype_of(element)
        fixed = tuple(width for width in widths if width is not None)
        if fixed == widths and not is_text(dtype):
            return columns.DenseColumn(groups, leaf, fixed, dtype, content_bytes=0)

        with self._readable():
            sizes = groups.sizes(leaf, self.store)
            if fixed == widths:
                return columns.DenseColumn(groups, leaf, fixed, dtype, sizes.encoded_bytes)
            if columns.is_bytes(element):
                return columns.VariableColumn(groups, leaf, dtype, sizes.encoded_bytes)
            shape = self._even_shape(leaf, sizes, depth=len(widths))
        if shape is not None:
            return columns.EvenLists(groups, leaf, shape, dtype, sizes.encoded_bytes)
        if dtype.kind not in "biuf":
            raise Unreadable(f"it has lists of {element} that differ in length. Leave it out of `fields`")
        content_bytes = max(sizes.encoded_bytes, int(sizes.values.sum()) * dtype.itemsize)
        return columns.VariableColumn(groups, leaf, dtype, content_bytes)

    def _even_shape(self, leaf: Leaf, sizes: LeafSizes, depth: int) -> tuple[int, ...] | None:
        """The shape of each row, if the first rows have one, and no group's size denies it."""
        rows = np.diff(self._groups.edges)
        for counts in (*self._groups.list_counts(leaf), sizes.values):
            means = set((counts[rows > 0] / rows[rows > 0]).tolist())
            if len(means) != 1 or (mean := means.pop()) < 1 or not mean.is_integer():
                return None

        probed = max(1 + _PROBED_VALUES // int(mean), _PROBED_ROWS if depth > 1 else 0)
        if mean == 1 and not sizes.are_exact.all():  # an empty list counts as one value
            probed = int(rows.sum())
        shapes = set()
        for column in self._groups.first_rows(probed, leaf, self.store):
            try:
                shapes |= {tuple(columns.unfolded(column, leaf).widths)} if len(column) else set()
            except columns.NullValue:
                return None
            if len(shapes) > 1 or not all(itertools.chain(*shapes)):
                return None
        return next((shape for shape in shapes if math.prod(shape) == mean), None)

    def _why_no_array(self, path: str) -> str:
        members = [name for name in self._listed if name.startswith(f"{path}.")]
        return f"it is a nested column. Name one of {listed(members)}" if members else super()._why_no_array(path)

    def _table_named_in(self, path: str) -> None:
        """No column is a table."""

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (Undecodable, UnicodeDecodeError) as error:
            raise Unreadable(f"it is a truncated or damaged {self.format} file ({error}). Copy it again") from error


class ParquetContainer(ArrowContainer):
    format = "Parquet"
    _open = staticmethod(open_parquet)


def _columns_of(schema: Any) -> Iterator[_ArrowColumn]:
    from pyarrow import types

    numbers = itertools.count()

    def leaves(
        kind: Any, names: tuple[str, ...], column: int, widths: tuple[int | None, ...]
    ) -> Iterator[_ArrowColumn]:
        if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
            is_transposed = (kind.permutation or []) != sorted(kind.permutation or [])
            element = kind if is_transposed else kind.value_type  # the first is refused, if it is read
            yield _ArrowColumn(Leaf(names, column, next(numbers)), (*widths, *kind.shape), element)
            return
        kind = getattr(kind, "storage_type", kind)
        if types.is_struct(kind) and kind.num_fields:
            for member in kind:
                yield from leaves(member.type, (*names, member.name), column, widths)
        elif columns.is_list(kind):
            yield from leaves(kind.value_type, names, column, (*widths, getattr(kind, "list_size", None)))
        else:
            element = kind.value_type if types.is_dictionary(kind) else kind
            if columns.is_bytes(element):
                widths = (*widths, element.byte_width if types.is_fixed_size_binary(element) else None)
            own_numbers = list(itertools.islice(numbers, _leaf_count(kind)))
            yield _ArrowColumn(Leaf(names, column, own_numbers[0]), widths, element)

    for number, field in enumerate(schema):
        yield from leaves(field.type, (field.name,), number, ())


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _dtype_of(element: Any) -> np.dtype:
    from pyarrow import types

    if columns.is_bytes(element):
        return np.dtype(np.uint8)
    if str(element) in ("string", "large_string", "string_view"):
        return h5py.string_dtype()
    if types.is_boolean(element):
        return np.dtype(bool)
    if types.is_integer(element) or types.is_floating(element):
        kind = "f" if types.is_floating(element) else "iu"[types.is_unsigned_integer(element)]
        return np.dtype(f"{kind}{element.byte_width}")
    if types.is_timestamp(element) or types.is_duration(element):
        return np.dtype(f"{'M' if types.is_timestamp(element) else 'm'}8[{element.unit}]")
    if types.is_date(element):
        return np.dtype("M8[D]" if types.is_date32(element) else "M8[ms]")
    if getattr(element, "permutation", None):
        raise Unreadable("its tensors are stored transposed. Write them from `numpy.ascontiguousarray`")
    problem = "holds only nulls" if types.is_null(element) else f"has type {element}, which torch cannot hold"
    raise Unreadable(f"it {problem}. Leave it out of `fields`")


def _features_of(schema: Any) -> Any:
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        return None


def _class_names(feature: Any, leaf: Leaf) -> list[str] | None:
    """Those of a `ClassLabel`, which may lie inside lists and structs."""
    for name in leaf.names:
        feature = _item_of(feature.get(name)) if isinstance(feature, dict) else None
    names = feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None
    return list(map(str, names)) if isinstance(names, list) and names else None


def _item_of(feature: Any) -> Any:
    """What lies inside any lists, which have two spellings."""
    if isinstance(feature, list) and feature:
        return _item_of(feature[0])
    is_list = isinstance(feature, dict) and "_type" in feature and "feature" in feature
    return _item_of(feature["feature"]) if is_list else feature


def saved_files(folder: str) -> list[str]:
    """The Arrow files of a folder from `save_to_disk`, in order and without the caches beside them. Else none."""
    with contextlib.suppress(TypeError, KeyError):
        return [join(folder, entry["filename"]) for entry in _json_at(join(folder, "state.json"))["_data_files"]]
    with contextlib.suppress(TypeError, LookupError):
        splits = _json_at(join(folder, "dataset_dict.json"))["splits"]
        sources = ", ".join(f"{_SPLITS[name]}={join(folder, name)}" for name in splits if name in _SPLITS)
        raise DataError(
            f"{folder}: it holds the splits {listed(splits)}. "
            f"Give each of your splits a subfolder, as in {sources or f'train={join(folder, splits[0])}'}."
        )
    return []


def _json_at(path: str) -> Any:
    """None if there is no such file, or it is no JSON."""
    with contextlib.suppress(ValueError):
        return json.loads(peek(path, 0, min(size_of(path), _MOST_JSON_BYTES))) if is_file(path) else None
    return None
