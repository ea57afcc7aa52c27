"""Read every value of a source, and report damage, NaNs, bad images or token ids and files that disagree.

The exit status is 0 if all is well, 1 if there are faults, and 2 if the check could not start.

  batchloom check train/
  batchloom check train.h5 --fields x,y --allow-nan
"""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Hashable, Iterator
from typing import Any

from tqdm import tqdm

from batchloom.cli.inspection.consistency import find_inconsistencies
from batchloom.cli.inspection.data_spec import DataSpec, add_source_arguments, open_dataset, parse_data_spec
from batchloom.cli.inspection.file_names import split_folders
from batchloom.cli.inspection.guessing import known_guesses
from batchloom.cli.inspection.scanner import ArrayScanner
from batchloom.cli.inspection.survey import (
    FileFault,
    Survey,
    count_chunks,
    describe_absent,
    survey_source,
    why_no_tensor,
)
from batchloom.cli.text import counted, printable
from batchloom.datasets.base import Dataset
from batchloom.datasets.language_model import LanguageModelDataset
from batchloom.errors import DataError, check_integer
from batchloom.formats.array import Array
from batchloom.formats.chunks import ChunkCount
from batchloom.sizes import format_bytes

_JSON_VERSION = 1
_SEQ_LEN_FOR_ANY_EXAMPLE = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--allow-nan", action="store_true", help="accept NaN and infinity")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, with every row")


def run(args: argparse.Namespace) -> int:
    spec = parse_data_spec(args)
    check_integer("row_axis", spec.row_axis, least=None, optional=True)
    survey = survey_source(spec)
    if spec.names_fields:
        _refuse_unknown_fields(survey)
    skipped = _remove_unusable_fields(survey)

    # First the metadata.
    layouts = [] if spec.names_fields else [guess.as_options() for guess in known_guesses(survey)]
    faults = [*survey.faults, *find_inconsistencies(spec, survey, rows_line_up=not layouts)]
    if not faults:
        faults = list(_dataset_faults(spec, survey, layouts))
    allowed_ids = {} if faults else _allowed_token_ids(spec, survey)

    # Then the values, file by file.
    file_numbers = {file: number for number, file in enumerate(survey.formats)}
    arrays = [array for field_arrays in survey.fields.values() for array in field_arrays]
    arrays.sort(key=lambda array: file_numbers.get(array.file.path, 0))
    faults += _scan(arrays, allowed_ids, row_axis=spec.row_axis, allow_nan=args.allow_nan)
    faults.sort(key=lambda fault: file_numbers.get(fault.file, -1))

    absent = _absent_chunks(survey)
    if args.json:
        _print_json(arrays, faults, skipped, absent)
    else:
        for name, count in absent.items():
            print(printable(describe_absent(name, count)))
        _print_text(arrays, faults, skipped, file_count=len(survey.formats))
    return 1 if faults else 0


def _refuse_unknown_fields(survey: Survey) -> None:
    """A field that no file has is a mistake in the command line, not a fault of the data."""
    for fault in survey.faults:
        if fault.field and fault.field not in survey.fields and "no such array" in fault.message:
            raise DataError(fault.message)


def _remove_unusable_fields(survey: Survey) -> dict[str, str]:
    """Remove the fields that cannot become tensors from the survey, and return the reason for each."""
    reasons = {}
    for name, arrays in list(survey.fields.items()):
        if reason := why_no_tensor(arrays[0]):
            reasons[name] = reason
            del survey.fields[name]
    return reasons


def _dataset_faults(spec: DataSpec, survey: Survey, layouts: list[dict[str, Any]]) -> Iterator[FileFault]:
    """What the dataset itself objects to. It is opened only if no guess is needed to tell which one is meant."""
    first_file = next(iter(survey.formats))
    if survey.kind == "arrays" and not spec.names_fields and not layouts:
        if not survey.fields:
            yield FileFault(first_file, None, f"{first_file}: it has no array that torch can hold.")
        return

    for options in layouts or [{}]:
        try:
            _open_with_any_seq_len(dataclasses.replace(spec, options=options | spec.options), survey)
            return
        except DataError as error:
            message = str(error)
    named_files = (file for file in survey.formats if message.startswith(f"{file}:"))
    yield FileFault(next(named_files, first_file), None, message)


def _allowed_token_ids(spec: DataSpec, survey: Survey) -> dict[Hashable, range]:
    """For each array of tokens, the stored ids that training accepts, where the size of the vocabulary is known."""
    if survey.kind != "tokens":
        return {}
    dataset = _open_with_any_seq_len(spec, survey)
    assert isinstance(dataset, LanguageModelDataset)
    allowed_ids = dataset._allowed_ids()
    if survey.holds_tables and allowed_ids:  # the dataset reads the column as one run, and the scan row by row
        column = survey.fields.get(spec.options.get("field") or "input_ids", [])
        return dict.fromkeys((array.base.key for array in column), next(iter(allowed_ids.values())))
    return allowed_ids


def _open_with_any_seq_len(spec: DataSpec, survey: Survey) -> Dataset:
    """Unless the user gave a `seq_len`, tokens are not at fault for being too few for a window or too many for one."""
    options = spec.options
    if survey.kind == "tokens" and survey.holds_tables:
        options = {"examples": "pad"} | options
    if survey.kind == "tokens" and "seq_len" not in options:
        seq_len = _SEQ_LEN_FOR_ANY_EXAMPLE if options.get("examples") else 1
        options = options | {"seq_len": seq_len}
    source = split_folders(spec.source) or spec.source
    return open_dataset(survey.kind, {"path": source, **spec.source_keys} if spec.source_keys else source, options)


def _scan(
    arrays: list[Array], allowed_ids: dict[Hashable, range], row_axis: int | None, allow_nan: bool
) -> list[FileFault]:
    progress_bar = tqdm(
        total=_total_bytes(arrays),
        desc="Reading",
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        leave=False,
        disable=None,  # shown only on a terminal
    )
    faults = []
    with progress_bar, ArrayScanner(row_axis, allow_nan, on_progress=progress_bar.update) as scanner:
        for array in arrays:
            faults += scanner.scan(array, allowed_ids.get(array.base.key))
    return faults


def _absent_chunks(survey: Survey) -> dict[str, ChunkCount]:
    """They are no fault, since Zarr leaves out chunks that hold only the fill value. But so does a broken-off copy."""
    counts = {}
    for name, arrays in survey.fields.items():
        with contextlib.suppress(DataError):  # the scan has reported it
            counts[name] = count_chunks(arrays)
    return {name: count for name, count in counts.items() if count and count.absent}


def _total_bytes(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _print_json(
    arrays: list[Array], faults: list[FileFault], skipped: dict[str, str], absent: dict[str, ChunkCount]
) -> None:
    findings = {
        "version": _JSON_VERSION,
        "bytes": _total_bytes(arrays),
        "faults": [dataclasses.asdict(fault) for fault in faults],
        "skipped": skipped,
        "absent_chunks": {name: count.absent for name, count in absent.items()},
    }
    print(json.dumps(findings, indent=2))


def _print_text(arrays: list[Array], faults: list[FileFault], skipped: dict[str, str], file_count: int) -> None:
    for name, reason in skipped.items():
        print(printable(f"Not read: {name!r}: {reason}."))
    for fault in faults:
        print(printable(fault.message))

    extent = f"{counted(len(arrays), 'array')} of {counted(file_count, 'file')}"
    verdict = counted(len(faults), "fault") if faults else "all is well"
    if not any(array.dtype.hasobject for array in arrays):  # whose size the metadata does not tell
        extent = f"{format_bytes(_total_bytes(arrays))} in {extent}"
    print(f"Read {extent}: {verdict}.")
