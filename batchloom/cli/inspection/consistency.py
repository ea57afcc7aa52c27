"""Finding the files and arrays of a survey that disagree with one another, for `check`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from batchloom.cli.inspection.array_names import split_in
from batchloom.cli.inspection.data_spec import DataSpec
from batchloom.cli.inspection.file_names import files_by_split
from batchloom.cli.inspection.survey import FileFault, Survey, axis_in, row_shape
from batchloom.errors import listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.conventions.sparse import PARTS
from batchloom.formats.dtypes import common, describe

_MAX_ROW_COUNTS_SHOWN = 12


def find_inconsistencies(spec: DataSpec, survey: Survey, rows_line_up: bool) -> Iterator[FileFault]:
    """Every missing array and every mismatch of shapes, dtypes or row counts. A dataset would stop at the first.

    Without `rows_line_up`, the format says what a row of each array is, and only missing arrays are looked for.
    """
    if survey.kind == "tokens":
        return

    reported = {(fault.file, fault.field) for fault in survey.faults}
    ragged = bool(spec.options.get("ragged") or spec.options.get("seq_len"))
    for name, arrays in survey.fields.items():
        for file in _files_that_lack(name, spec, survey):
            if (file, name) not in reported:
                yield _field_fault(file, name, f"it is missing, but {arrays[0].file.path} has it")
        if rows_line_up and (spec.names_fields or "*" not in name):
            yield from _mismatched_arrays(arrays, spec.row_axis, ragged)

    if rows_line_up:
        yield from _mismatched_row_counts(spec, survey)


def _would_be_read(name: str, spec: DataSpec) -> bool:
    """Without `fields`, a DataModule reads the top-level arrays. Others may be anything, such as one for each clip."""
    return spec.names_fields or ("/" not in name and "*" not in name)


def _is_linked(arrays: list[Array], survey: Survey) -> bool:
    """Whether any of the arrays lies behind a link to a file outside the source, whose path it then bears."""
    return any(array.file.path not in survey.formats for array in arrays)


def _files_that_lack(name: str, spec: DataSpec, survey: Survey) -> list[str]:
    """The files that should have this field, and do not."""
    arrays = survey.fields[name]
    if survey.joined or _is_linked(arrays, survey):
        return []

    if split_in(name) and files_by_split(list(survey.formats)):  # test.h5 need not have x_train
        return []

    files_with_field = {array.file.path for array in arrays}
    most_files_have_it = len(files_with_field) > len(survey.formats) / 2
    if not (_would_be_read(name, spec) or most_files_have_it):
        return []
    return [file for file in survey.formats if file not in files_with_field]


def _mismatched_arrays(arrays: list[Array], row_axis: int | None, ragged: bool) -> Iterator[FileFault]:
    """The arrays of one field whose row shape or dtype does not go with that of the majority."""
    arrays = [array for array in arrays if array.nbytes]
    if not arrays:
        return

    signatures = [(row_shape(array, row_axis), array.dtype) for array in arrays]
    [(commonest, _)] = Counter(signatures).most_common(1)
    usual = arrays[signatures.index(commonest)]
    usual_shape = row_shape(usual, row_axis)
    usual_name = f"{listed([usual.name])} in {usual.file.path}"

    for array in arrays:
        shape = row_shape(array, row_axis)
        if len(array.shape) != len(usual.shape) or (shape != usual_shape and not ragged):
            cause = f"its rows have the shape {shape}, but {usual_name} has {usual_shape}"
            yield _field_fault(array.file.path, array.name, f"{cause}. If that is meant, add ragged=pad")
        if common(usual.dtype, array.dtype) is None:
            cause = f"it holds {describe(array.dtype)}, but {usual_name} has {describe(usual.dtype)}"
            yield _field_fault(array.file.path, array.name, f"{cause}, and no type holds both")


def _mismatched_row_counts(spec: DataSpec, survey: Survey) -> Iterator[FileFault]:
    for (file, _), counts in _row_counts(spec, survey).items():
        if len(set(counts.values())) == 1:
            continue

        descriptions = [f"{name!r} has {count}" for name, count in counts.items()]
        if len(descriptions) > _MAX_ROW_COUNTS_SHOWN:
            descriptions = [*descriptions[:_MAX_ROW_COUNTS_SHOWN], "..."]
        message = f"{file}: its arrays differ in rows: {', '.join(descriptions)}."
        if not spec.names_fields:
            message += " If they need not line up, name those that must with --fields."
        yield FileFault(file, None, message)


def _row_counts(spec: DataSpec, survey: Survey) -> dict[tuple[str, str | None], Counter[str]]:
    """The rows of each field that should line up with others, by file and split: x_train need not match x_test."""
    sparse_parts = set() if spec.names_fields else _sparse_matrix_parts(survey)
    counts: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    for name, arrays in survey.fields.items():
        if not _would_be_read(name, spec) or _is_linked(arrays, survey) or name in sparse_parts:
            continue

        split = None if spec.names_fields else split_in(name)
        partners = next(iter(survey.fields.values()))  # of joined files, those that are paired with the other fields'
        for number, array in enumerate(arrays):
            axis = axis_in(array.shape, spec.row_axis)
            partner = partners[number if len(partners) == len(arrays) else 0] if survey.joined else array
            if axis is not None:
                counts[partner.file.path, split][name] += array.shape[axis]
    return counts


def _sparse_matrix_parts(survey: Survey) -> set[str]:
    """The names of the arrays that make up sparse matrices, whose lengths differ by design."""
    prefixes = [name.removesuffix("indptr") for name in survey.fields if name.endswith("indptr")]
    return {prefix + part for prefix in prefixes for part in (*PARTS, "shape")}


def _field_fault(file: str, name: str, cause: str) -> FileFault:
    return FileFault(file, name, str(field_error(file, name, cause)))
