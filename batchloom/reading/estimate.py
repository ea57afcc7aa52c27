"""How much an epoch decodes under the cache's policies, estimated without reading anything."""

import numpy as np

from batchloom.ranges import ceil_div, distinct
from batchloom.reading.access import (
    AccessPattern,
    CacheGroup,
    reach_of_blocks,
    requests_of,
    touched_share,
    widened_to_chunks,
)
from batchloom.reading.volumes import VolumeField

_BLOCKS_PROBED = 16  # spread over the data, to estimate the tiles that a sample costs
_MOST_SAMPLES_PROBED = 4096  # of each


def excess_decoding(groups: list[CacheGroup], access: AccessPattern) -> float:
    """About how many times an epoch decodes the bytes that its samples need, once it has loaded what it keeps."""
    needed = 0.0
    decoded = 0.0
    for group in groups:
        if isinstance(group.main, VolumeField):
            needed += min(group.total_bytes, access.samples * group.sample_rows * group.row_bytes)
            if group.encoded:
                decoded += _tiles_decoded(group, group.main, access) * group.span_bytes
            continue
        rows = min(len(group.main), access.samples * group.sample_rows)
        needed += rows * group.row_bytes
        if group.policy != "resident" and access.samples_at is None:
            rows_decoded = _rows_decoded(group, access) if group.encoded else rows
            decoded += rows_decoded * group.row_bytes
    return decoded / max(1, needed)


def _rows_decoded(group: CacheGroup, access: AccessPattern) -> float:
    field = group.main
    bands = ceil_div(np.diff(field.segments), field.grain).sum()
    mean_band_rows = len(field) / bands
    uncached = access.samples * (group.sample_rows + mean_band_rows - 1)
    if group.policy != "lru":
        return uncached

    reach = None if access.pattern == "scattered" else reach_of_blocks(group, access)
    if reach is None:
        hit_rate = group.slots / len(group.firsts)
        return uncached * (1 - hit_rate)

    chunks = widened_to_chunks(field, reach)
    if access.pattern == "in order":  # neighbouring blocks then share the chunk between them
        chunks = chunks.union()
    each_block_once = float(chunks.total)
    if not group.by_block:
        each_block_once *= touched_share(group, access)
    holds_all_lanes = group.slots >= min(access.lanes, len(group.firsts))
    return each_block_once if holds_all_lanes else max(each_block_once, uncached)


def _tiles_decoded(group: CacheGroup, field: VolumeField, access: AccessPattern) -> float:
    """Samples that are read close together share their tiles: those of a block, or else each alone."""
    if group.slots == len(field.tiles) or access.block_edges is None or access.pattern == "in order":
        return 0
    edges = access.block_edges
    probed_blocks = distinct(np.arange(_BLOCKS_PROBED) * (len(edges) - 1) // _BLOCKS_PROBED)
    tile_count = 0
    sample_count = 0
    for block in probed_blocks.tolist():
        places = np.arange(edges[block], min(edges[block + 1], edges[block] + _MOST_SAMPLES_PROBED))
        samples = places if access.samples_at is None else access.samples_at(places)
        tiles = np.concatenate([field.tiles.of_request(request) for request in requests_of(group, access, samples)])
        if access.pattern == "blocks":
            tiles = distinct(tiles)
        tile_count += len(tiles)
        sample_count += len(samples)

    in_an_epoch = access.samples * tile_count / sample_count
    if access.pattern == "scattered":
        hit_rate = group.slots / len(field.tiles)
        return in_an_epoch * (1 - hit_rate)
    return 0 if in_an_epoch <= group.slots else in_an_epoch
