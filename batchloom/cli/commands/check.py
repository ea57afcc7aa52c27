"""Read every value of a source, and report damage, NaNs, bad token ids and files that disagree, by file and row.

The exit status is 0 if all is well, 1 if there are faults, and 2 if the check could not start.

  batchloom check train/
  batchloom check train.h5 --fields x,y --allow-nan
"""

import argparse
import dataclasses
import json
from collections.abc import Hashable, Iterator

from tqdm import tqdm

from batchloom.cli.inspection.consistency import find_inconsistencies
from batchloom.cli.inspection.data_spec import DataSpec, add_source_arguments, open_dataset, parse_data_spec
from batchloom.cli.inspection.file_names import split_folders
from batchloom.cli.inspection.guessing import has_known_layout, ranked_guesses
from batchloom.cli.inspection.scanner import ArrayScanner
from batchloom.cli.inspection.survey import FileFault, Survey, survey_source, why_no_tensor
from batchloom.cli.text import counted, printable
from batchloom.datasets.base import Dataset
from batchloom.datasets.language_model import LanguageModelDataset
from batchloom.errors import DataError, check_integer
from batchloom.formats.array import Array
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
    is_known = not spec.names_fields and has_known_layout(survey)
    faults = [*survey.faults, *find_inconsistencies(spec, survey, rows_line_up=not is_known)]
    if not faults:
        faults = list(_dataset_faults(spec, survey, is_known))
    allowed_ids = {} if faults else _allowed_token_ids(spec, survey)

    # Then the values, file by file.
    file_numbers = {file: number for number, file in enumerate(survey.formats)}
    arrays = [array for field_arrays in survey.fields.values() for array in field_arrays]
    arrays.sort(key=lambda array: file_numbers.get(array.file.path, 0))
    faults += _scan(arrays, allowed_ids, row_axis=spec.row_axis, allow_nan=args.allow_nan)
    faults.sort(key=lambda fault: file_numbers.get(fault.file, -1))

    if args.json:
        _print_json(arrays, faults, skipped)
    else:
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


def _dataset_faults(spec: DataSpec, survey: Survey, is_known: bool) -> Iterator[FileFault]:
    """What the dataset itself objects to. It is opened only if no guess is needed to tell which one is meant."""
    first_file = next(iter(survey.formats))
    if is_known:
        spec = dataclasses.replace(spec, options=ranked_guesses(spec, survey)[0].as_options() | spec.options)
    elif survey.kind == "arrays" and not spec.names_fields:
        if not survey.fields:
            yield FileFault(first_file, None, f"{first_file}: it has no array that torch can hold.")
        return

    try:
        _open_with_any_seq_len(spec, survey)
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
    return dataset._allowed_ids()


def _open_with_any_seq_len(spec: DataSpec, survey: Survey) -> Dataset:
    """Unless the user gave a `seq_len`, tokens are not at fault for being too few for a window or too many for one."""
    options = spec.options
    if survey.kind == "tokens" and "seq_len" not in options:
        seq_len = _SEQ_LEN_FOR_ANY_EXAMPLE if options.get("examples") else 1
        options = options | {"seq_len": seq_len}
    return open_dataset(survey.kind, split_folders(spec.source) or spec.source, options)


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


def _total_bytes(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _print_json(arrays: list[Array], faults: list[FileFault], skipped: dict[str, str]) -> None:
    findings = {
        "version": _JSON_VERSION,
        "bytes": _total_bytes(arrays),
        "faults": [dataclasses.asdict(fault) for fault in faults],
        "skipped": skipped,
    }
    print(json.dumps(findings, indent=2))


def _print_text(arrays: list[Array], faults: list[FileFault], skipped: dict[str, str], file_count: int) -> None:
    for name, reason in skipped.items():
        print(printable(f"Not read: {name!r}: {reason}."))
    for fault in faults:
        print(printable(fault.message))

    extent = f"{counted(len(arrays), 'array')} of {counted(file_count, 'file')}"
    verdict = counted(len(faults), "fault") if faults else "all is well"
    print(f"Read {format_bytes(_total_bytes(arrays))} in {extent}: {verdict}.")
