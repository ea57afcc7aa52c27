"""List files: text with a path on each line, as people write it by hand and on any system."""

import glob
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from batchloom.errors import DataError
from batchloom.sizes import MIB
from batchloom.storage.locations import matches_of, size_of
from batchloom.storage.store import peek
from batchloom.storage.urls import Url, is_url, is_web, protocol_of

# A file beyond these limits is taken for something other than a list.
_MAX_LIST_BYTES = 256 * MIB
_MAX_LINE_LENGTH = 2**16

_MAX_HASHES_IN_NAME = 8  # how many `#` in a line are tried as the start of its comment
_MAX_QUOTED_LENGTH = 200  # how much of a line an error shows
_INVISIBLE_MARKS = "\ufeff\u200b\u202a\u202c"  # they come along when paths are pasted
_DOS_END_OF_FILE = "\x1a"
_QUOTES = "\"'“”‘’"  # noqa: RUF001 - editors put in curly ones
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8
_COMMENT_START = re.compile(r"(?<=\s)#")
_QUOTED_NAME = re.compile(r"""["“'‘](.+?)["”'’]\s*(#.*)?""")  # noqa: RUF001


def decode_text(data: bytes) -> str:
    """Text as editors save it, in UTF-8, UTF-16 or UTF-32, with `\\n` for every line end and no marks at its ends.

    Bytes that are not UTF-8 become surrogates, since file names may be in any encoding.
    """
    encoding = json.detect_encoding(data)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
    return text.rstrip(_DOS_END_OF_FILE)


@dataclass(frozen=True)
class ListLine:
    """A line of a list file that is neither blank nor a comment."""

    list_path: str
    number: int  # from 1
    text: str

    @property
    def where(self) -> str:
        """The start of an error about this line."""
        return f"{self.list_path}, line {self.number}"

    @property
    def is_url(self) -> bool:
        return is_url(self.text.lstrip(_QUOTES))

    @property
    def uncommented(self) -> str:
        """The text before the first `#` that follows white space."""
        return _COMMENT_START.split(self.text)[0].strip()

    @property
    def unquoted(self) -> str:
        return self.uncommented.strip(_QUOTES)

    def url_in_remote_list(self) -> Url:
        """What the line names, if the list is itself remote. A relative name starts beside the list."""
        list_url = self.list_path
        assert isinstance(list_url, Url)
        name = self.unquoted
        if not is_url(name):
            return list_url.parent.child(name.replace("\\", "/"))

        url = Url(name, list_url.settings)
        if _may_share_login(url, list_url):
            return url
        return Url(name, replace(url.settings, storage_options={}))  # a list must not send our login elsewhere

    def local_paths(self, folder: str, format_names: str) -> list[str]:
        """The paths or globs that the line names. A relative one starts beside the list, or from `folder`."""
        for name in self._readings():
            path = self._resolve(name, folder)
            if path is not None:
                return [path]

        paths = self._several_files(folder)
        if paths is None:
            raise self._not_found(format_names)
        return paths

    def _readings(self) -> list[str]:
        """The names that the line may mean, the longest first: quotes and a `#` may be part of a name too."""
        quoted = _QUOTED_NAME.fullmatch(self.text)
        if quoted:
            return [self.text, quoted[1]]
        comments = islice(_COMMENT_START.finditer(self.text), _MAX_HASHES_IN_NAME)
        without_comment = [self.text[: comment.start()].rstrip() for comment in comments]
        return [self.text, *reversed(without_comment)]

    def _several_files(self, folder: str) -> list[str] | None:
        """Caffe splits a list on any white space. The files of a line that is written so, or else None."""
        paths = []
        for name in self.uncommented.split():
            path = self._resolve(name, folder)
            if path is None:
                return None
            paths.append(path)
        return paths if all(map(os.path.isfile, paths)) else None

    def _resolve(self, name: str, folder: str) -> str | None:
        """The path that a name stands for, if it exists or is a glob that matches something."""
        roots = (os.path.dirname(self.list_path), folder)
        for spelling in dict.fromkeys(_spellings(name)):
            expanded = os.path.expanduser(spelling)
            is_pattern = glob.has_magic(expanded)
            candidates = [os.path.abspath(os.path.join(root, expanded)) for root in roots]
            existing = [path for path in candidates if os.path.exists(path) or (is_pattern and matches_of(path))]
            if len({os.path.realpath(path) for path in existing}) > 1:
                raise DataError(
                    f"{self.where}: {spelling!r} is ambiguous: both {existing[0]} and {existing[1]} exist. "
                    "Use an absolute path."
                )
            if existing:
                return existing[0]
        return None

    def _not_found(self, format_names: str) -> DataError:
        namesake = os.path.join(os.path.dirname(self.list_path), os.path.basename(self.uncommented))
        if os.path.isfile(namesake):
            hint = "A file of that name lies beside the list: run from where the list's paths start, or name the files"
        else:
            hint = f"A file that is not {format_names} is read as a list with one path on each line"
        shown = self.text[:_MAX_QUOTED_LENGTH]
        return DataError(f"{self.where}: {shown!r} is found neither beside the list nor in the working folder. {hint}.")


def read_list_file(path: str) -> list[ListLine] | None:
    """The lines that name something, or None if the file is no list."""
    size = size_of(path)
    if size > _MAX_LIST_BYTES:
        return None
    try:
        text = decode_text(peek(path, 0, size))
    except UnicodeDecodeError:
        return None
    if _CONTROL_CHARACTER.search(text) or max(map(len, text.split("\n"))) > _MAX_LINE_LENGTH:
        return None
    return lines_of(path, text)


def lines_of(path: str, text: str) -> list[ListLine]:
    """The lines that would name something if this text, from `decode_text`, were a list."""
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip().strip(_INVISIBLE_MARKS).strip()
        if line and not line.startswith("#"):
            lines.append(ListLine(path, number, line))
    return lines


def _may_share_login(url: Url, list_url: Url) -> bool:
    """Whether `url` leads to the list's own server. Outside HTTP, every bucket of the same protocol does."""
    if is_web(url):
        return url.origin.lower() == list_url.origin.lower()
    return protocol_of(url) == protocol_of(list_url)


def _spellings(name: str) -> Iterator[str]:
    """The name as written, then as Windows or macOS may have meant it."""
    yield name
    name = name.replace("\\", "/")
    yield name

    encoded = name.encode("utf-8", "surrogateescape")
    yield os.fsdecode(encoded)  # where the locale is not UTF-8
    if _UNDECODED_BYTE.search(name):
        name = encoded.decode("cp1252", "replace")
    yield unicodedata.normalize("NFC", name)
    yield unicodedata.normalize("NFD", name)
