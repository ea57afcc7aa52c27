"""List the fields of a source, say how each would be read and shuffled, and print a config to paste.

Only metadata is read, and a few values that may be encoded images. `batchloom check` reads all values.

  batchloom inspect train.h5
  batchloom inspect 'shards/*.npz' --fields x,y memory_limit=4GiB
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from batchloom.cli.inspection.config_text import as_yaml
from batchloom.cli.inspection.data_spec import add_source_arguments, parse_data_spec
from batchloom.cli.inspection.report import build_report
from batchloom.cli.inspection.suggestion import suggest_config
from batchloom.cli.inspection.survey import describe_absent, survey_source
from batchloom.cli.text import counted, format_table, printable
from batchloom.errors import DataError
from batchloom.formats.chunks import ChunkCount
from batchloom.sizes import format_bytes
from batchloom.storage.urls import is_url

_DEFAULT_MAX_LINES = 50  # of fields, and of problems
_MAX_DTYPE_WIDTH = 40  # the dtype of a table lists all of its columns
_NOUNS = {"Zarr": "Zarr store", "image folder": "image folder", "tar": "tar shard"}
_COLUMN_TITLES = ["field", "shape", "dtype", "chunks", "compression", "size", "stored", "shuffle", "read path"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--all", action="store_true", help=f"list more than {_DEFAULT_MAX_LINES} fields, and the format's own"
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print everything as JSON")
    output_format.add_argument("--yaml", action="store_true", help="print the config alone")


def run(args: argparse.Namespace) -> int:
    spec = parse_data_spec(args)
    survey = survey_source(spec)
    if survey.faults and (not survey.fields or spec.names_fields):
        raise DataError(survey.faults[0].message)

    if args.yaml:
        suggestion = suggest_config(spec, survey)
        print(as_yaml(suggestion.config))
        for note in suggestion.notes:
            print(printable(note), file=sys.stderr)
    elif args.json:
        report = build_report(spec, survey, include_internal=True)
        print(json.dumps(report, indent=2))
    else:
        report = build_report(spec, survey, include_internal=args.all)
        print(_format_report(report, max_lines=None if args.all else _DEFAULT_MAX_LINES))
    return 0


def _format_report(report: dict[str, Any], max_lines: int | None) -> str:
    lines = [printable(_describe_files(report["files"])), ""]

    fields = report["fields"]
    rows = [_table_row(field) for field in fields[:max_lines]]
    lines.append(format_table([_COLUMN_TITLES, *rows]))
    lines += _note_on_omitted(len(fields), max_lines)

    problems = [f"Field {field['name']!r}: {field['obstacle']}" for field in fields if field["obstacle"]]
    problems += [fault["message"] for fault in report["faults"]]
    if problems:
        lines += ["", "Not usable:"]
        lines += [f"  {printable(problem)}" for problem in problems[:max_lines]]
        lines += _note_on_omitted(len(problems), max_lines)

    lines.append("")
    for field in fields[:max_lines]:
        if field["chunk_count"] and field["chunk_count"]["absent"]:
            lines.append(printable(describe_absent(field["name"], ChunkCount(**field["chunk_count"]))))
    if report["config"]:
        shuffle = report["shuffle"]
        lines.append(printable(f"{counted(report['samples'], 'sample')} of {report['sample']}"))
        lines.append(f"Shuffle: {shuffle['kind']}, because {shuffle['reason']}.")
    lines += map(printable, report["notes"])
    if report["config"]:
        lines += ["", "# A config for Hydra's `instantiate`:", report["yaml"]]
    return "\n".join(lines)


def _note_on_omitted(count: int, max_lines: int | None) -> list[str]:
    if max_lines is None or count <= max_lines:
        return []
    return [f"  ... and {count - max_lines:,} more: see --all"]


def _describe_files(files: list[dict[str, Any]]) -> str:
    location = _common_location([file["path"] for file in files])
    counts = Counter(file["format"] for file in files)
    formats = ", ".join(counted(count, _NOUNS.get(name, f"{name} file")) for name, count in counts.items())
    sizes = [file["bytes"] for file in files]
    return f"{location}: {formats}" + ("" if None in sizes else f", {format_bytes(sum(sizes))} on disk")


def _common_location(paths: list[str]) -> str:
    if not any(map(is_url, paths)):
        return os.path.commonpath(paths)

    # `commonpath` would drop one slash of `://`.
    common_parts = os.path.commonprefix([path.split("/") for path in paths])  # noqa: RUF071 - these are lists
    return "/".join(common_parts)


def _table_row(field: dict[str, Any]) -> list[str]:
    name = field["name"]
    if "*" in name and field["arrays"] > 1:
        name += f" ({field['arrays']:,} arrays)"

    dtype = field["dtype"]
    if len(dtype) > _MAX_DTYPE_WIDTH:
        dtype = dtype[: _MAX_DTYPE_WIDTH - len("...")] + "..."

    return [
        name,
        _format_shape(field["shape"]) if field["shape"] else "scalar",
        dtype,
        _format_shape(field["chunks"]) if field["chunks"] else "-",
        field["compression"] or "-",
        _format_size(field["bytes"]),
        _format_size(field["stored_bytes"]),
        field["shuffle"]["kind"] if field["shuffle"] else "-",
        field["read_path"],
    ]


def _format_shape(shape: Iterable[int | None]) -> str:
    return "x".join("?" if length is None else str(length) for length in shape)


def _format_size(nbytes: int | None) -> str:
    return "?" if nbytes is None else format_bytes(nbytes)
