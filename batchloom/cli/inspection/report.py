"""What `inspect` says about a source. The report is made of plain dicts, which `--json` prints as they are."""

import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from batchloom.cli.inspection.array_names import is_internal
from batchloom.cli.inspection.config_text import as_yaml
from batchloom.cli.inspection.data_spec import DataSpec
from batchloom.cli.inspection.suggestion import DEFAULT_MEMORY_LIMIT, suggest_config
from batchloom.cli.inspection.survey import FileFault, Survey, axis_in, count_chunks, why_no_tensor
from batchloom.cli.text import counted
from batchloom.errors import DataError, check_choice, check_integer
from batchloom.formats.array import Array
from batchloom.formats.conventions.matlab import holds_references
from batchloom.formats.dtypes import describe
from batchloom.formats.hdf5.describe import ChunkedArray
from batchloom.formats.hdf5.filters import FILTER_NAMES
from batchloom.formats.hdf5.h5py_array import H5pyArray
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.formats.npz import CompressedMember
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.views import TableColumn, as_numbers
from batchloom.kernel.libraries import missing_for, through_python
from batchloom.reading.field import Field
from batchloom.sampling.frozen import LARGE_SAMPLE
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.sampler import Sampler, check_lanes
from batchloom.sizes import format_bytes, parse_bytes
from batchloom.storage.locations import is_folder, size_of

_JSON_VERSION = 1
_MOST_CHUNKS_LOOKED_AT = 1000  # for each field; each may cost a request
_ZIP_METHOD_NAMES = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2"}


class _StorageSummary(NamedTuple):
    """How one array lies on disk."""

    chunks: tuple[int, ...] | None
    compression: str  # the names of its filters, or empty
    nbytes: int | None  # None if the metadata does not tell


def build_report(spec: DataSpec, survey: Survey, include_internal: bool) -> dict[str, Any]:
    """Describe the files, fields and faults, and suggest a config.

    A format's own bookkeeping arrays are listed with `include_internal`, or if the files have no others.
    """
    names = [name for name in survey.fields if include_internal or not is_internal(name)]
    if not names:
        names = list(survey.fields)

    files = [{"path": path, "format": survey.formats[path], "bytes": _file_size(path)} for path in survey.formats]
    cuts = {array.file.path: array.base.truncation for arrays in survey.fields.values() for array in arrays}
    faults = [*survey.faults, *(FileFault(path, None, f"{path}: {cut}.") for path, cut in cuts.items() if cut)]
    return {
        "version": _JSON_VERSION,
        "kind": survey.kind,
        "files": files,
        "fields": [_describe_field(name, spec, survey) for name in names],
        "faults": [{"file": fault.file, "field": fault.field, "message": fault.message} for fault in faults],
        **_describe_suggestion(spec, survey),
    }


def _file_size(path: str) -> int | None:
    return None if is_folder(path) else size_of(path)


def _describe_suggestion(spec: DataSpec, survey: Survey) -> dict[str, Any]:
    try:
        suggestion = suggest_config(spec, survey)
    except DataError as error:
        empty = dict.fromkeys(("samples", "sample", "shuffle", "config", "yaml"))
        return empty | {"notes": [f"There is no config to offer. {error}"]}

    return {
        "samples": len(suggestion.dataset),
        "sample": suggestion.dataset.sample_shapes(),
        "shuffle": _describe_shuffle(suggestion.dataset.layout, suggestion.arguments),
        "config": suggestion.config,
        "yaml": as_yaml(suggestion.config),
        "notes": suggestion.notes,
    }


def _describe_field(name: str, spec: DataSpec, survey: Survey) -> dict[str, Any]:
    arrays = survey.fields[name]
    row_axis = axis_in(arrays[0].shape, spec.row_axis)
    storages = [_summarize_storage(array) for array in arrays]
    stored_sizes = [storage.nbytes for storage in storages]
    is_references = holds_references(arrays[0])
    obstacle = why_no_tensor(arrays[0])

    shuffle = None
    has_samples = row_axis is not None or spec.row_axis is None  # with `row_axis=null`, each array is one sample
    if has_samples and not obstacle and not is_references and survey.kind != "tokens":
        try:
            shuffle = _describe_field_shuffle(arrays, row_axis, spec.options)
        except DataError as error:
            obstacle = str(error)

    # Only reading tells the size of variable-length values.
    size_is_known = not any(array.dtype.hasobject for array in arrays)
    stored_bytes = sum(filter(None, stored_sizes)) if size_is_known and None not in stored_sizes else None
    count = None
    try:
        count = count_chunks(arrays, _MOST_CHUNKS_LOOKED_AT)
    except DataError as error:
        obstacle = str(error)
    if count and count.looked_at:
        stored_bytes = count.stored_bytes * count.total // count.looked_at
    return {
        "name": name,
        "arrays": len(arrays),
        "shape": _joint_shape(arrays, row_axis),
        "dtype": "references" if is_references else _join_distinct(map(_dtype_name, arrays)),
        "chunks": storages[0].chunks,
        "compression": _join_distinct(storage.compression for storage in storages) or None,
        "bytes": sum(array.nbytes for array in arrays) if size_is_known else None,
        "stored_bytes": stored_bytes,
        "chunk_count": count and count._asdict(),
        "read_path": _join_distinct(map(_read_path, arrays)),
        "shuffle": shuffle,
        "obstacle": obstacle,
    }


def _read_path(array: Array) -> str:
    stored = array.references if isinstance(array, VariableArray) else array
    stored = stored.data if isinstance(stored, SparseMatrix) else stored
    in_python = [] if stored.storage is None else missing_for(stored.storage.filters)
    return f"{array.method}, {through_python(in_python)}" if in_python else array.method


def _joint_shape(arrays: list[Array], row_axis: int | None) -> list[int | None]:
    """The shape of the arrays joined along `row_axis`, with None for any other axis in which they differ."""
    ndim = len(arrays[0].shape)
    shapes = [array.shape for array in arrays if len(array.shape) == ndim]

    joint: list[int | None] = []
    for axis, lengths in enumerate(zip(*shapes, strict=True)):
        if axis == row_axis:
            joint.append(sum(lengths))
        elif len(set(lengths)) == 1:
            joint.append(lengths[0])
        else:
            joint.append(None)
    return joint


def _dtype_name(array: Array) -> str:
    return str(array.dtype) if why_no_tensor(array) else describe(array.dtype)


def _join_distinct(texts: Iterable[str]) -> str:
    distinct = dict.fromkeys(text for text in texts if text)
    return " / ".join(distinct)


def _summarize_storage(array: Array) -> _StorageSummary:
    if isinstance(array, TableColumn):
        table = _summarize_storage(array.outer)
        share = array.nbytes / max(1, array.outer.nbytes)
        return table._replace(nbytes=table.nbytes and int(table.nbytes * share))

    if isinstance(array, SparseMatrix):
        data = _summarize_storage(array.data)
        indices = _summarize_storage(array.indices)
        return _StorageSummary(None, data.compression, data.nbytes and data.nbytes + (indices.nbytes or 0))

    if isinstance(array, VariableArray):
        return _summarize_storage(array.references)

    if isinstance(array, ChunkedArray):
        compression = "+".join(hdf5_filter.name for hdf5_filter in array.filters)
        return _StorageSummary(array.storage.tile, compression, int(array.index.sizes.sum()))

    if isinstance(array, H5pyArray):
        compression = "+".join(FILTER_NAMES.get(code, f"filter {code}") for code in array.filters)
        is_chunked = bool(compression) or any(side > 1 for side in array.chunks[: array.dataset_axes])
        chunks = array.chunks if is_chunked else None
        return _StorageSummary(chunks, compression, round(array.stored_share * array.nbytes))

    if isinstance(array, CompressedMember):
        compression = _ZIP_METHOD_NAMES.get(array.info.compress_type, "LZMA")
        return _StorageSummary(None, compression, array.info.compress_size)

    if array.storage is not None and array.storage.index is not None:
        return _StorageSummary(array.storage.tile, array.compression, None)
    if array.encoded:
        return _StorageSummary(array.chunks, array.compression, None)
    return _StorageSummary(None, "", array.nbytes)


def _describe_field_shuffle(
    arrays: list[Array], row_axis: int | None, options: dict[str, Any]
) -> dict[str, str] | None:
    """The shuffle of a dataset that has only this field, or None if it has no rows."""
    row_axes = () if row_axis is None else (row_axis,)
    field = Field([as_numbers(array) for array in arrays], row_axes, ragged=True)
    if len(field) == 0:
        return None
    all_rows = Runs([0], [len(field)])
    return _describe_shuffle(Layout(all_rows, (field.chunking(),)), options)


def _describe_shuffle(layout: Layout, options: dict[str, Any]) -> dict[str, str]:
    """The kind of shuffle that a training loader with these options would choose, and why."""
    requested = options.get("shuffle", "auto")
    block_size = options.get("block_size")
    lanes = options.get("lanes", "auto")
    check_lanes(lanes)
    check_choice("shuffle", requested, ("auto", "global", "blocks", True, False))
    check_integer("block_size", block_size, optional=True)
    check_integer("batch_size", options.get("batch_size"), optional=True)
    limit = parse_bytes(options.get("memory_limit", DEFAULT_MEMORY_LIMIT))

    sampler = Sampler(
        layout, training=True, shuffle=requested, block_size=block_size, lanes=lanes, limit=limit, step_size=1
    )
    kind = sampler.shuffle.kind
    blocks = sampler.blocks_for(sampler.shuffle)

    data_size = f"the data ({format_bytes(blocks.data_bytes)})"
    memory_limit = f"memory_limit ({format_bytes(limit)})"
    if layout.continuous:
        reason = "continuous=True keeps the order"
    elif requested not in ("auto", True):
        reason = f"shuffle={requested} was asked for"
    elif blocks.fits:
        reason = f"{data_size} fits {memory_limit}"
    else:
        reason = f"{data_size} exceeds {memory_limit}, {_how_samples_are_read(layout, kind)}"

    if kind == "blocks":
        reason += f"; a batch mixes {sampler.shuffle.lanes} of {counted(len(blocks.starts), 'block')}"
    if better_limit := sampler.limit_for_good_shuffle():
        reason += f". That is a poor shuffle: set memory_limit={format_bytes(better_limit)} or more"
    return {"kind": kind, "reason": reason}


def _how_samples_are_read(layout: Layout, shuffle_kind: str) -> str:
    """The clause that explains the shuffle of data which exceeds the memory limit."""
    if shuffle_kind == "global":
        return f"but samples are {format_bytes(LARGE_SAMPLE)} or more and can be read singly"
    if all(field.singly for field in layout.fields):
        return f"and samples are under {format_bytes(LARGE_SAMPLE)}, too small to read singly"
    return "and samples are decoded many at a time"
