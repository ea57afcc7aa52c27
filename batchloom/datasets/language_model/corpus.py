"""The token files of a source, laid end to end: all that is known of them before they are cut into samples."""

import warnings
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchloom.datasets.language_model.finding import find_token_files
from batchloom.datasets.language_model.shards import open_shards
from batchloom.datasets.sources import mixture_of
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.tokens import IndexedTokens, TextArray
from batchloom.ranges import Ints, Ranges, edges_of, ints, range_of
from batchloom.reading.field import Field
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits, hold_out

if TYPE_CHECKING:
    from batchloom.datasets.language_model.boundaries import ExampleIndex


class Corpus:
    """The files of one split, end to end. Opening it reads only their metadata.

    A position is an index into `tokens`. Edges are where each part starts, followed by where the last one stops.

    Attributes:
        description: What messages call it.
        tokens: The tokens of all shards as one field.
        mask: Their masks, if there are any.
        variable: Whether each position is a variable-length row, rather than one token.
        edges: The positions of the shards.
        widths: The width of each shard's packed rows, or else its length. It is at least 1.
        mixture: The weights or shares of the sources.
        source_shards: The edges of those sources, counted in shards.
        source_edges: The positions of those sources.
        leaf_edges: The positions of the paths that the source lists. One path may name several files.
        example_indexes: The results of `find_examples`, which may read all tokens, by the id that ends an example.
    """

    def __init__(
        self, source: Any, split: str, field: str | None, dtype: np.dtype | None, mask: bool | str | None, by_row: bool
    ) -> None:
        parsed_source = find_token_files(source, split)
        self.description = str(parsed_source)
        self.mixture = mixture_of(parsed_source)
        leaves = list(parsed_source.leaves())
        files = [file for leaf in leaves for file in leaf.files]

        self.shards, self.vocabulary = open_shards(files, split, field, dtype, mask, by_row)
        self._check_all_or_none_text()
        self._check_all_or_none_variable()
        self.variable = any(shard.variable for shard in self.shards)

        self.edges = edges_of([shard.tokens.shape[0] for shard in self.shards])
        self.widths = np.maximum(1, ints([shard.width for shard in self.shards]))
        leaf_shards = edges_of([len(leaf.files) for leaf in leaves])
        self.leaf_edges = self.edges[leaf_shards]
        self.source_shards = leaf_shards[self.mixture.leaf_edges]
        self.source_edges = self.edges[self.source_shards]

        self.tokens = Field([shard.tokens for shard in self.shards])
        self._check_masks_of_tables(must_learn=split == "train")
        self.mask = self._open_masks()
        self.example_indexes: dict[int | None, ExampleIndex] = {}

    def _check_masks_of_tables(self, must_learn: bool) -> None:
        """Among the files of one source, a table that has lost its mask would have its prompts learnt."""
        for first, stop in pairwise(self.source_shards if self.mixture.weighted else [0, len(self.shards)]):
            tables = [shard for shard in self.shards[first:stop] if shard.is_table and shard.tokens.shape[0]]
            masked = [shard for shard in tables if shard.mask is not None]
            if not masked:
                continue
            if len(masked) < len(tables):
                raise next(shard for shard in tables if shard.mask is None).tokens.error(
                    f"it has no mask, but {masked[0].path} has. Store them alike. To learn all of its tokens, give "
                    "each kind of file a `share`, or set mask=False"
                )
            if must_learn and all(np.all(shard.first_labels == shard.lengths) for shard in masked):
                raise masked[0].tokens.error(
                    "by its masks no token is learnt, as when a chat template has no {% generation %} tags. "
                    "Make them again, as `batchloom tokenize` does, or set mask=False to learn all"
                )

    def _open_masks(self) -> Field | None:
        """In a file without a mask, beside files that have one, all tokens are learnt."""
        stored = next((shard.mask for shard in self.shards if shard.mask is not None), None)
        if stored is None:
            return None
        for shard in self.shards:
            if shard.mask is None:
                ones = np.broadcast_to(np.ones((), stored.dtype), shard.tokens.shape)
                shard.mask = InMemoryArray(shard.tokens.file, f"{shard.tokens.name} mask", ones)
        return Field([shard.mask for shard in self.shards if shard.mask is not None])

    def shard_of(self, positions: Ints) -> Ints:
        """The index of the shard that each position lies in."""
        return range_of(self.edges[:-1], positions)

    def locate(self, position: int) -> tuple[int, int]:
        """The index of the shard that a position lies in, and the position within that shard."""
        shard_index = int(self.shard_of(ints([position]))[0])
        return shard_index, position - int(self.edges[shard_index])

    def row_starts(self, positions: Ints) -> Ints:
        """The start of the packed row, or else of the file, that each position lies in."""
        shards = self.shard_of(positions)
        within_row = (positions - self.edges[shards]) % self.widths[shards]
        return positions - within_row

    def warn_if_one_based(self) -> None:
        """Warn of a file that is known to store each id plus 1."""
        for shard in self.shards:
            if isinstance(shard.tokens, IndexedTokens) and shard.tokens.index.adds_one:
                warnings.warn(
                    f"{shard.path}: its index is of fairseq's older kind, whose writer stores each id "
                    "plus 1. Set one_based=True for the ids of its dictionary.",
                    stacklevel=2,
                )
                return

    def _check_all_or_none_text(self) -> None:
        texts = [shard for shard in self.shards if isinstance(shard.tokens, TextArray)]
        others = [shard for shard in self.shards if not isinstance(shard.tokens, TextArray)]
        if texts and others:
            raise texts[0].tokens.error(
                f"it is text, to be read as bytes, but {others[0].path} holds token ids. "
                "Name one kind only, with a glob such as `*.bin`"
            )

    def _check_all_or_none_variable(self) -> None:
        variable = [shard for shard in self.shards if shard.variable]
        others = [shard for shard in self.shards if not shard.variable]
        if variable and others:
            raise variable[0].tokens.error(
                f"it has rows of variable length, but {others[0].path} has one run of tokens. Store them alike"
            )


class HeldOut(NamedTuple):
    """How to divide a training corpus."""

    fractions: Mapping[str, float]  # by split. It is empty if nothing is held out
    seed: int  # chooses the files, and which examples share a pack
    by_file: bool  # whether whole files are held out, rather than the tail


def split_by_file(file_edges: Ints, held_out: HeldOut) -> dict[str, Ranges]:
    """Whole files for each fraction and for "train", in the unit of `file_edges`. Empty files do not count."""
    edges = np.unique(file_edges)
    file_count = len(edges) - 1
    # Divide a dataset that has one sample for each file.
    layout = Layout(Runs([0], [file_count]))
    units = SplitUnits(np.arange(file_count + 1), np.arange(file_count))
    files_by_split = hold_out(layout, held_out.fractions, held_out.seed, units)
    return {split: Ranges(edges[files.firsts], edges[files.stops]) for split, files in files_by_split.items()}
