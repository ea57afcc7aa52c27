"""Read every value of a source, and report damage, NaNs, bad token ids and files that disagree, by file and row.

The exit status is 0 if all is well, 1 if there are faults, and 2 if the check could not start.

  batchloom check train/
  batchloom check train.h5 --fields x,y --allow-nan
"""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Hashable, Iterator

from tqdm import tqdm

from batchloom.cli.request import Request, add_source_arguments, open_dataset, request_of
from batchloom.cli.scanning import Scanner
from batchloom.cli.survey import Fault, Survey, split_in, survey_of, why_no_tensor
from batchloom.cli.text import counted, printable
from batchloom.datasets.base import Dataset
from batchloom.datasets.conventions.sparse import PARTS
from batchloom.datasets.language_model import LanguageModelDataset
from batchloom.errors import DataError, check_integer, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.dtypes import common, describe
from batchloom.sizes import format_bytes

_JSON_VERSION = 1
_LONGEST_EXAMPLE = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--allow-nan", action="store_true", help="accept NaN and infinity")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, with every row")


def run(args: argparse.Namespace) -> int:
    request = request_of(args)
    row_axis = request.options.get("row_axis", 0)
    check_integer("row_axis", row_axis, least=None, optional=True)
    survey = survey_of(request)
    if request.options.get("fields"):  # a field that no file has is a slip of the pen, not a fault of the data
        for fault in survey.faults:
            if fault.field and fault.field not in survey.fields and "no such array" in fault.message:
                raise DataError(fault.message)
    skipped = {name: why for name, arrays in survey.fields.items() if (why := why_no_tensor(arrays[0]))}
    survey.fields = {name: arrays for name, arrays in survey.fields.items() if name not in skipped}
    faults = survey.faults + list(_disagreements(request, survey, row_axis))
    faults = faults or list(_refusals(request, survey))

    allowed = {} if faults else _allowed_ids(request, survey)

    order = {file: at for at, file in enumerate(survey.formats)}
    arrays = sorted((a for arrays in survey.fields.values() for a in arrays), key=lambda a: order.get(a.file.path, 0))
    total = sum(array.nbytes for array in arrays)
    bar = tqdm(total=total, desc="Reading", unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=None)
    with bar, Scanner(row_axis, args.allow_nan, bar.update) as scanner:
        for array in arrays:
            faults += scanner.faults_in(array, allowed.get(array.base.key))
    faults.sort(key=lambda fault: order.get(fault.file, -1))

    if args.json:
        found = [dataclasses.asdict(fault) for fault in faults]
        json.dump({"version": _JSON_VERSION, "bytes": total, "faults": found, "skipped": skipped}, sys.stdout, indent=2)
        print()
    else:
        for line in (*(f"Not read: {name!r}: {why}." for name, why in skipped.items()), *(f.message for f in faults)):
            print(printable(line))
        verdict = counted(len(faults), "fault") if faults else "all is well"
        extent = f"{counted(len(arrays), 'array')} of {counted(len(order), 'file')}"
        print(f"Read {format_bytes(total)} in {extent}: {verdict}.")
    return 1 if faults else 0


def _disagreements(request: Request, survey: Survey, row_axis: int | None) -> Iterator[Fault]:
    """All of them, where a dataset stops at the first. The majority of the arrays is taken to be right."""
    if survey.kind == "tokens":
        return
    faulty = {(fault.file, fault.field) for fault in survey.faults}
    asked = bool(request.options.get("fields"))
    rows: dict[tuple[str, str | None], dict[str, int]] = {}
    in_matrices = set() if asked else _parts_of_matrices(survey)
    for name, arrays in survey.fields.items():
        having = {array.file.path for array in arrays}
        # Without `fields`, a DataModule reads the top-level arrays. Others may be anything, such as one for each clip.
        read = asked or not {"/", "*"} & set(name)
        linked = not having <= survey.formats.keys()  # then its arrays name other files
        if not linked and (read or 2 * len(having) > len(survey.formats)):
            for file in survey.formats:
                if file not in having and (file, name) not in faulty:
                    yield _fault(file, name, f"it is missing, but {arrays[0].file.path} has it")
        if asked or "*" not in name:
            yield from _unlike(arrays, row_axis, bool(request.options.get("ragged") or request.options.get("seq_len")))
        for array in arrays if read and not linked and name not in in_matrices else ():
            if (axis := _axis_in(array, row_axis)) is not None:  # x_train and x_test need not agree
                counts = rows.setdefault((array.file.path, None if asked else split_in(name)), {})
                counts[name] = counts.get(name, 0) + array.shape[axis]
    for (file, _), counts in rows.items():
        if len(set(counts.values())) > 1:
            told = ", ".join(f"{name!r} has {count}" for name, count in list(counts.items())[:12])
            advice = "" if asked else " If they need not line up, name those that must with --fields."
            yield Fault(file, None, f"{file}: its arrays differ in rows: {told}{', ...' * (len(counts) > 12)}.{advice}")


def _parts_of_matrices(survey: Survey) -> set[str]:
    """The arrays that make up sparse matrices, whose lengths differ by design."""
    prefixes = [name.removesuffix("indptr") for name in survey.fields if name.endswith("indptr")]
    return {prefix + part for prefix in prefixes for part in (*PARTS, "shape")}


def _axis_in(array: Array, axis: int | None) -> int | None:
    return axis % len(array.shape) if axis is not None and -len(array.shape) <= axis < len(array.shape) else None


def _unlike(arrays: list[Array], row_axis: int | None, ragged: bool) -> Iterator[Fault]:
    def row_shape(array: Array) -> tuple[int, ...]:
        return tuple(length for axis, length in enumerate(array.shape) if axis != _axis_in(array, row_axis))

    if not (arrays := [array for array in arrays if array.nbytes]):
        return
    commonest = Counter((row_shape(array), array.dtype) for array in arrays).most_common(1)[0][0]
    usual = next(array for array in arrays if (row_shape(array), array.dtype) == commonest)
    theirs = f"{listed([usual.name])} in {usual.file.path} has"
    for array in arrays:
        if len(array.shape) != len(usual.shape) or (row_shape(array) != row_shape(usual) and not ragged):
            cause = f"its rows have the shape {row_shape(array)}, but {theirs} {row_shape(usual)}"
            yield _fault(array.file.path, array.name, f"{cause}. If that is meant, add ragged=pad")
        if common(usual.dtype, array.dtype) is None:
            cause = f"it holds {describe(array.dtype)}, but {theirs} {describe(usual.dtype)}, and no type holds both"
            yield _fault(array.file.path, array.name, cause)


def _refusals(request: Request, survey: Survey) -> Iterator[Fault]:
    """Whatever else the dataset itself objects to, where it is known which one is meant."""
    first = next(iter(survey.formats))
    if survey.kind != "arrays" or request.options.get("fields"):
        try:
            _open(request, survey)
        except DataError as error:
            yield Fault(
                next((file for file in survey.formats if str(error).startswith(f"{file}:")), first), None, str(error)
            )
    elif not survey.fields:
        yield Fault(first, None, f"{first}: it has no array that torch can hold.")


def _allowed_ids(request: Request, survey: Survey) -> dict[Hashable, range]:
    """For each array of tokens, the stored ids that training accepts, where the size of the vocabulary is known."""
    if survey.kind != "tokens":
        return {}
    dataset = _open(request, survey)
    assert isinstance(dataset, LanguageModelDataset)
    return dataset._allowed_ids()


def _open(request: Request, survey: Survey) -> Dataset:
    # Tokens are not at fault for being fewer than a window, or more than an example, of a length that nobody asked for.
    options = request.options
    if survey.kind == "tokens" and "seq_len" not in options:
        options = options | {"seq_len": _LONGEST_EXAMPLE if options.get("examples") else 1}
    return open_dataset(survey.kind, request.source, options)


def _fault(file: str, name: str, cause: str) -> Fault:
    return Fault(file, name, str(field_error(file, name, cause)))
