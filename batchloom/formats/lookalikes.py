"""Saying what a file is that no format reads, and what to do about it. Each description follows "it is "."""

import os

from batchloom.storage.locations import suffix_of
from batchloom.storage.store import peek

GIT_LFS_MAGIC = b"version https://git-lfs"
ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")  # the second is an empty archive

_HEAD_BYTES = 1024  # enough for the name of an archive's first member
_AS_ARRAYS = "and give that in the source {'arrays': {...}}"
_AS_TABLE = "Save it as Parquet, as with pandas' `to_parquet`"
_NAME_FOLDER = "Name the folder of the images, or the one above the folders of their classes"

_BY_MAGIC = {
    (GIT_LFS_MAGIC,): "a Git LFS pointer, not the data. Run `git lfs pull`",
    (b"/annex/objects/",): "a git-annex pointer, not the data. Run `git annex get`",
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): "a web page, not the data. Check the link, and download it again",
    (b"MATLAB 5.0",): "a MATLAB file older than v7.3, which is not HDF5. Save it with `save(..., '-v7.3')`",
    (b"CDF\1", b"CDF\2", b"CDF\5"): "a netCDF-3 file, which is not HDF5. Convert it with `nccopy -k nc4`",
    (b"\x0e\x03\x13\x01",): "an HDF4 file, not HDF5. Convert it with `h4toh5`",
    (b"\x1f\x8b",): "compressed with gzip as a whole. Unpack it with `gunzip`",
    (b"BZh9",): "compressed with bzip2 as a whole. Unpack it with `bunzip2`",
    (b"\xfd7zXZ\0",): "compressed with xz as a whole. Unpack it with `unxz`",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard as a whole. Unpack it with `unzstd`",
    (b"7z\xbc\xaf",): "a 7-Zip archive. Unpack it",
    (b"Rar!\x1a",): "a RAR archive. Unpack it",
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): "a pickle, which is never loaded. Save it as HDF5 or NPZ",
    (b"\xff\xd8\xff",): f"a JPEG image. {_NAME_FOLDER}",
    (b"\x89PNG",): f"a PNG image. {_NAME_FOLDER}",
    (b"GIF87a", b"GIF89a"): f"a GIF image. {_NAME_FOLDER}",
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): f"a TIFF file. Open it with `tifffile.imread` or `memmap`, {_AS_ARRAYS}",
    (b"SIMPLE  =",): f"a FITS file. Open it with astropy's `fits.getdata`, {_AS_ARRAYS}",
    (b"root\0",): f"a ROOT file. {_AS_TABLE}",
    (b"SQLite format 3",): f"an SQLite database. {_AS_TABLE}",
    (b"Obj\1",): f"an Avro file. {_AS_TABLE}",
    (b"FEA1\0",): f"a Feather file of version 1, which is not Arrow. {_AS_TABLE}",
}

# Files whose first bytes say too little.
_BY_SUFFIX = {
    (".mat",): "not HDF5: a MATLAB file older than v7.3, perhaps. Save it with `save(..., '-v7.3')`",
    (".bmp", ".webp", ".avif"): f"an image. {_NAME_FOLDER}",
    (".safetensors",): f"a safetensors file. Open it with `safetensors.torch.load_file`, {_AS_ARRAYS}",
    (".nii",): f"a NIfTI volume. Open it with `nibabel.load(path).dataobj`, {_AS_ARRAYS}",
    (".grib", ".grib2", ".grb", ".grb2"): f"a GRIB file. Open it with xarray and cfgrib, {_AS_ARRAYS}",
    (".dcm",): "a DICOM file. Save its pixels as HDF5 or NPZ",
    (".wav", ".flac", ".mp3", ".ogg"): "a sound file. For speech use `SpeechDataModule`, or else save it as HDF5",
    (".mp4", ".avi", ".mkv", ".mov", ".webm"): "a video, which is not decoded. Save its frames as HDF5 or Zarr",
    (".tfrecord", ".tfrecords"): "a TFRecord file. Convert it to Parquet or HDF5, or read it with `DALIDataModule`",
    (".mdb", ".lmdb"): "an LMDB database. Convert it to Parquet or HDF5, or read it with a Dataset of your own",
    (".orc",): f"an ORC table. {_AS_TABLE}",
    (".xls", ".xlsx", ".ods"): f"a spreadsheet. {_AS_TABLE}",
}

# Text, which may also be a list of files.
_TEXT_BY_SUFFIX = {
    (".csv", ".tsv"): f"a table as text. {_AS_TABLE}",
    (".json", ".jsonl", ".ndjson"): f"JSON. {_AS_TABLE}, or for a language model run `batchloom tokenize`",
}


def lookalike(path: str) -> str | None:
    """What a file is, if its first bytes or its suffix tell."""
    head = peek(path, 0, _HEAD_BYTES)
    if not head:
        return "empty. Copy or write it again"
    for magics, description in _BY_MAGIC.items():
        if head.startswith(magics):
            return description
    if head.startswith(ZIP_MAGICS) and b"/data.pkl" in head:
        return f"a file of `torch.save`, which is never unpickled. Open it with `torch.load(mmap=True)`, {_AS_ARRAYS}"
    if os.path.basename(path) in (
        "zarr.json",
        ".zgroup",
        ".zarray",
        "state.json",
        "dataset_info.json",
        "dataset_dict.json",
    ):
        return "the metadata of a folder of data. Name that folder"
    named = _by_suffix(path, _BY_SUFFIX)
    if named is None and head.startswith(ZIP_MAGICS):
        return "a ZIP archive with no NPY arrays. Unpack it"
    return named


def text_lookalike(path: str) -> str | None:
    """What a text file is, once it has turned out to be no list of files."""
    return _by_suffix(path, _TEXT_BY_SUFFIX)


def _by_suffix(path: str, descriptions: dict[tuple[str, ...], str]) -> str | None:
    suffix = suffix_of(path)
    return next((description for suffixes, description in descriptions.items() if suffix in suffixes), None)
