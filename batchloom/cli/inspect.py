"""List the fields of a source, say how each would be read and shuffled, and print a config to paste.

Only metadata is read. `batchloom check` reads the values.

  batchloom inspect train.h5
  batchloom inspect 'shards/*.npz' --fields x,y memory_limit=4GiB
"""

import argparse
import json
import os
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable
from typing import Any

from batchloom.cli.guessing.guess import is_internal
from batchloom.cli.request import Request, add_source_arguments, request_of
from batchloom.cli.suggestion import as_yaml, suggest
from batchloom.cli.survey import Survey, survey_of, why_no_tensor
from batchloom.cli.text import counted, printable, table
from batchloom.datasets.conventions.matlab import holds_references
from batchloom.errors import DataError, check_choice, check_integer
from batchloom.formats.array import Array
from batchloom.formats.dtypes import describe
from batchloom.formats.hdf5.chunked import ChunkedArray
from batchloom.formats.hdf5.filters import FILTER_NAMES
from batchloom.formats.hdf5.library import H5pyArray
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.formats.npz import CompressedMember
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.views import TableColumn, as_numbers
from batchloom.io.locations import size_of
from batchloom.io.urls import is_url
from batchloom.reading.field import Field
from batchloom.sampling.frozen import LARGE_SAMPLE
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import format_bytes, parse_bytes

_MOST_LINES = 50
_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--all", action="store_true", help=f"list more than {_MOST_LINES} fields, and the format's own")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print everything as JSON")
    form.add_argument("--yaml", action="store_true", help="print the config alone")


def run(args: argparse.Namespace) -> int:
    request = request_of(args)
    survey = survey_of(request)
    if survey.faults and (not survey.fields or request.options.get("fields")):
        raise DataError(survey.faults[0].message)
    if args.yaml:
        suggestion = suggest(request, survey)
        print(as_yaml(suggestion.config))
        for note in suggestion.notes:
            print(printable(note), file=sys.stderr)
    else:
        report = _report(request, survey, args.all or args.json)
        print(json.dumps(report, indent=2) if args.json else _as_text(report, None if args.all else _MOST_LINES))
    return 0


def _report(request: Request, survey: Survey, with_internals: bool) -> dict[str, Any]:
    shown = {name: arrays for name, arrays in survey.fields.items() if with_internals or not is_internal(name)}
    report: dict[str, Any] = {
        "version": _JSON_VERSION,
        "kind": survey.kind,
        "files": [{"path": path, "format": kind, "bytes": size_of(path)} for path, kind in survey.formats.items()],
        "fields": [
            _field(name, arrays, request.options, survey.kind) for name, arrays in (shown or survey.fields).items()
        ],
        "faults": [{"file": fault.file, "field": fault.field, "message": fault.message} for fault in survey.faults],
    }
    try:
        suggestion = suggest(request, survey)
    except DataError as error:
        empty = dict.fromkeys(("samples", "sample", "shuffle", "config", "yaml"))
        return report | empty | {"notes": [f"There is no config to offer. {error}"]}
    return report | {
        "samples": len(suggestion.dataset),
        "sample": suggestion.dataset.sample_shapes(),
        "shuffle": _shuffle(suggestion.dataset.layout, suggestion.arguments),
        "config": suggestion.config,
        "yaml": as_yaml(suggestion.config),
        "notes": suggestion.notes,
    }


def _field(name: str, arrays: list[Array], options: dict[str, Any], kind: str) -> dict[str, Any]:
    """`shape` has the rows of all arrays together, and None along an axis where they differ."""
    shapes = [array.shape for array in arrays if len(array.shape) == len(arrays[0].shape)]
    shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes, strict=True)]
    axis = options.get("row_axis", 0)
    has_rows = isinstance(axis, int) and -len(shape) <= axis < len(shape)
    if has_rows:
        shape[axis] = sum(one[axis] for one in shapes)
    storage = [_storage(array) for array in arrays]
    sized = not any(array.dtype.hasobject for array in arrays)  # only reading tells the size of variable-length values
    references = holds_references(arrays[0])
    obstacle = why_no_tensor(arrays[0])
    shuffle = None
    if not (obstacle or references) and kind != "tokens" and (has_rows or axis is None):
        try:
            column = Field(list(map(as_numbers, arrays)), (axis % len(shape),) if has_rows else (), ragged=True)
            if len(column):
                shuffle = _shuffle(Layout(Runs([0], [len(column)]), (column.chunking(),)), options)
        except DataError as error:
            obstacle = str(error)
    return {
        "name": name,
        "arrays": len(arrays),
        "shape": shape,
        "dtype": "references" if references else _joined(map(_type_of, arrays)),
        "chunks": storage[0][0],
        "compression": _joined(compression for _, compression, _ in storage) or None,
        "bytes": sum(array.nbytes for array in arrays) if sized else None,
        "stored_bytes": sum(size for _, _, size in storage) if sized else None,
        "read_path": _joined(array.method for array in arrays),
        "shuffle": shuffle,
        "obstacle": obstacle,
    }


def _type_of(array: Array) -> str:
    return str(array.dtype) if why_no_tensor(array) else describe(array.dtype)


def _joined(texts: Iterable[str]) -> str:
    return " / ".join(dict.fromkeys(filter(None, texts)))


def _storage(array: Array) -> tuple[tuple[int, ...] | None, str, int]:
    """Chunks, filters and bytes on disk."""
    if isinstance(array, TableColumn):
        chunks, filters, size = _storage(array.outer)
        return chunks, filters, size * array.nbytes // max(1, array.outer.nbytes)
    if isinstance(array, SparseMatrix):
        _, filters, size = _storage(array.data)
        return None, filters, size + _storage(array.indices)[2]
    if isinstance(array, VariableArray):
        return _storage(array.references)
    if isinstance(array, ChunkedArray):
        return array.storage.tile, "+".join(each.name for each in array.filters), int(array.index.sizes.sum())
    if isinstance(array, H5pyArray):
        filters = "+".join(FILTER_NAMES.get(code, f"filter {code}") for code in array.filters)
        chunked = filters or max(array.chunks[: array.axes], default=1) > 1
        return array.chunks if chunked else None, filters, round(array.stored_share * array.nbytes)
    if isinstance(array, CompressedMember):
        method = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2"}.get(array.info.compress_type, "LZMA")
        return None, method, array.info.compress_size
    return None, "", array.nbytes


def _shuffle(layout: Layout, options: dict[str, Any]) -> dict[str, Any]:
    asked, block_size = options.get("shuffle", "auto"), options.get("block_size")
    check_choice("shuffle", asked, ("auto", "global", "blocks", True, False))
    check_integer("block_size", block_size, optional=True)
    check_integer("batch_size", options.get("batch_size"), optional=True)
    limit = parse_bytes(options.get("memory_limit", "1GiB"))
    sampler = Sampler(layout, training=True, shuffle=asked, block_size=block_size, limit=limit, step_size=1)
    kind, blocks = sampler.shuffle.kind, sampler.blocks_for(sampler.shuffle)
    size, room = f"the data ({format_bytes(blocks.data_bytes)})", f"memory_limit ({format_bytes(limit)})"
    if layout.continuous:
        reason = "continuous=True keeps the order"
    elif asked not in ("auto", True):
        reason = f"shuffle={asked} was asked for"
    elif blocks.fits:
        reason = f"{size} fits {room}"
    elif kind == "global":
        reason = f"{size} exceeds {room}, but samples are {format_bytes(LARGE_SAMPLE)} or more and can be read singly"
    else:
        singly = all(field.singly for field in layout.fields)
        why = f"under {format_bytes(LARGE_SAMPLE)}, too small to read singly" if singly else "decoded many at a time"
        reason = f"{size} exceeds {room}, and samples are {why}"
    if kind == "blocks":
        reason += f"; a batch mixes {sampler.shuffle.lanes} of {counted(len(blocks.starts), 'block')}"
    if enough := sampler.limit_for_good_shuffle():
        reason += f". That is a poor shuffle: set memory_limit={format_bytes(enough)} or more"
    return {"kind": kind, "reason": reason}


def _as_text(report: dict[str, Any], most: int | None) -> str:
    files, fields = report["files"], report["fields"]
    formats = ", ".join(counted(n, f"{kind} file") for kind, n in Counter(file["format"] for file in files).items())
    place = _common_place([file["path"] for file in files])
    lines = [printable(f"{place}: {formats}, {format_bytes(sum(file['bytes'] for file in files))} on disk"), ""]
    head = ["field", "shape", "dtype", "chunks", "compression", "size", "stored", "shuffle", "read path"]
    lines.append(table([head, *map(_row, fields[:most])]))
    problems = [f"Field {field['name']!r}: {field['obstacle']}" for field in fields if field["obstacle"]]
    problems += [fault["message"] for fault in report["faults"]]
    lines += [f"  ... and {len(fields) - most:,} more: see --all"] if most and len(fields) > most else []
    lines += ["", "Not usable:", *(f"  {printable(text)}" for text in problems[:most])] if problems else []
    lines += [f"  ... and {len(problems) - most:,} more: see --all"] if most and len(problems) > most else []
    lines.append("")
    if report["config"]:
        lines.append(printable(f"{counted(report['samples'], 'sample')} of {report['sample']}"))
        lines.append("Shuffle: {kind}, because {reason}.".format(**report["shuffle"]))
    lines += map(printable, report["notes"])
    lines += ["", "# A config for Hydra's `instantiate`:", report["yaml"]] if report["config"] else []
    return "\n".join(lines)


def _common_place(paths: list[str]) -> str:
    if not any(map(is_url, paths)):
        return os.path.commonpath(paths)
    return "/".join(os.path.commonprefix([path.split("/") for path in paths]))  # noqa: RUF071 - these are lists


def _row(field: dict[str, Any]) -> list[str]:
    def sides(lengths: Iterable[int | None]) -> str:
        return "x".join("?" if length is None else str(length) for length in lengths)

    return [
        field["name"] + f" ({field['arrays']:,} arrays)" * ("*" in field["name"] and field["arrays"] > 1),
        sides(field["shape"]) or "scalar",
        field["dtype"] if len(field["dtype"]) <= 40 else field["dtype"][:37] + "...",
        sides(field["chunks"] or ()) or "-",
        field["compression"] or "-",
        *("?" if field[size] is None else format_bytes(field[size]) for size in ("bytes", "stored_bytes")),
        field["shuffle"]["kind"] if field["shuffle"] else "-",
        field["read_path"],
    ]
