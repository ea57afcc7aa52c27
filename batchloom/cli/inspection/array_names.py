"""What the path of an array says about it: its split, its series, and whether it holds labels, ids or edges."""

import re
from collections import Counter
from collections.abc import Collection

# From so many siblings on, names that differ only in their numbers are one series. A few arrays, such as x1 and x2,
# are more likely to be columns.
_MIN_GROUPS_IN_SERIES = 3
_MIN_ARRAYS_IN_SERIES = 10

_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes", "category", "gt", "truth", "celltype"}
_LABEL_WORDS |= {"cls"}  # WebDataset's
_TARGET_WORDS = {"mask", "masks", "seg", "segmentation", "segmentations", "annotations", "action", "actions", "next"}
_WEAK_LABEL_WORDS = {"type", "cluster", "clusters", "annotation", "leiden", "louvain", "condition"}
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "uid", "uuid", "barcode", "barcodes", "filename", "filenames"}
_TEXT_ID_WORDS = {"name", "names", "key", "keys", "path", "paths"}  # these mean ids only in an array of text

_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_SEPARATOR = re.compile(r"[/@]|\.(?!(?:png|jpe?g|npy|txt|json|cls)$)")  # not before the suffix of a tar member
_SPLIT_WORD = re.compile(r"(?<![A-Za-z])(train|val|test)(?![A-Za-z])")
_INTERNAL = re.compile(r"(^|/)(#refs#|#subsystem#|__categories|_i_[^/]+|_p_[^/]+)(/|$)|^_types/")
_EDGES = re.compile(r"(?i)(^|[/_.])(edges?|adj|adjacency|senders|receivers)([/_.]|$)")


def split_in(path: str) -> str | None:
    """The split that a path such as `x_train` or `test/y` names, if any."""
    match = _SPLIT_WORD.search(path)
    return match[1] if match else None


def with_split(path: str, split: str) -> str:
    """The path with `split` in place of the split that it names."""
    return _SPLIT_WORD.sub(split, path, count=1)


def path_parts(path: str) -> list[str]:
    """The names in a path: those of groups and arrays, of a table's `.column`, and of an `@attribute`."""
    return _SEPARATOR.split(path)


def is_label(path: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(_words_of(path))


def is_target(path: str) -> bool:
    """Whether the name is that of what a model predicts: a label, a mask, an action or a next state."""
    return is_label(path) or not _TARGET_WORDS.isdisjoint(_words_of(path))


def is_plain_label(path: str) -> bool:
    """Whether the name says nothing else, as `label` does and `big_label` does not."""
    return is_label(path) and len(_words_of(path)) == 1


def is_weak_label(path: str) -> bool:
    """Whether the name is one that labels often have, such as `cluster`, though it does not say so itself."""
    return not _WEAK_LABEL_WORDS.isdisjoint(_words_of(path))


def is_id(path: str, holds_text: bool = False) -> bool:
    """Whether the name is that of values which tell samples apart. A `class_id` or `cluster_id` does not."""
    if is_label(path) or is_weak_label(path):
        return False
    id_words = _ID_WORDS | _TEXT_ID_WORDS if holds_text else _ID_WORDS
    return not id_words.isdisjoint(_words_of(path))


def is_internal(path: str) -> bool:
    """Whether the array is the bookkeeping of MATLAB, AnnData, PyTables or JLD2."""
    return _INTERNAL.search(path) is not None


def is_about_edges(path: str) -> bool:
    """Whether the array belongs to the edges of a graph."""
    return _EDGES.search(path) is not None


def _words_of(path: str) -> list[str]:
    """The words in the last name of a path: `obs/CellID` has `cell` and `id`."""
    name = path_parts(path)[-1]
    return [word.lower() for word in _WORD.findall(name)]


def series_patterns(paths: Collection[str]) -> dict[str, str]:
    """For each path, the pattern of its series: `demo_7/obs` becomes `demo_*/obs` if there are enough like it.

    A path that is in no series is its own pattern.
    """
    nodes: set[tuple[str, ...]] = set()  # every group and array, as a tuple of names
    for path in paths:
        names = tuple(path.split("/"))
        nodes.update(names[:depth] for depth in range(1, len(names) + 1))
    sibling_counts = Counter((node[:-1], _with_stars(node[-1])) for node in nodes)

    patterns = {}
    for path in paths:
        names = tuple(path.split("/"))
        pattern = []
        for depth, name in enumerate(names):
            is_array = depth == len(names) - 1
            min_siblings = _MIN_ARRAYS_IN_SERIES if is_array else _MIN_GROUPS_IN_SERIES
            starred = _with_stars(name)
            in_series = sibling_counts[names[:depth], starred] >= min_siblings
            pattern.append(starred if in_series else name)
        patterns[path] = "/".join(pattern)
    return patterns


def _with_stars(name: str) -> str:
    return re.sub(r"\d+", "*", name)
