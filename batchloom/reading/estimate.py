"""How much an arrangement makes an epoch decode, estimated without reading anything."""

import numpy as np

from batchloom.ranges import Ints, distinct, edges_of
from batchloom.reading.access import AccessPattern, CacheGroup, reach_of_blocks, requests_of, touched_share, union
from batchloom.reading.volumes import VolumeField, boxes_of

_BLOCKS_PROBED = 16
_MOST_SAMPLES_PROBED = 4096  # of each


def excess_decoding(groups: list[CacheGroup], access: AccessPattern) -> float:
    """About how many times an epoch decodes the bytes that its samples need, once it has loaded what it keeps."""
    needed = 0.0
    decoded = 0.0
    for group in groups:
        if isinstance(group.main, VolumeField):
            needed += min(group.total_bytes, access.samples * group.sample_rows * group.row_bytes)
            decoded += _tiles_decoded(group, group.main, access) * group.span_bytes if group.encoded else 0
            continue
        rows = min(len(group.main), access.samples * group.sample_rows)
        needed += rows * group.row_bytes
        if group.keeping != "resident" and access.samples_at is None:
            decoded += (_rows_decoded(group, access) if group.encoded else rows) * group.row_bytes
    return decoded / max(1, needed)


def _rows_decoded(group: CacheGroup, access: AccessPattern) -> float:
    main = group.main
    mean_band = len(main) / (-(-np.diff(main.segments) // main.grain)).sum()
    one_by_one = access.samples * (group.sample_rows + mean_band - 1)
    if group.keeping != "lru":
        return one_by_one
    reach = reach_of_blocks(group, access) if access.pattern != "scattered" else None
    if reach is None:
        return one_by_one * (1 - group.slots / len(group.firsts))
    firsts = main.band_of(reach[0])[0]
    stops = main.band_of(reach[1] - 1)[1]
    if access.pattern == "in order":
        firsts, stops = union(firsts, stops)
    once = float(edges_of(stops - firsts)[-1])
    if not group.by_home:
        once *= touched_share(group, access)
    return once if group.slots >= min(access.lanes, len(group.firsts)) else max(once, one_by_one)


def _tiles_decoded(group: CacheGroup, field: VolumeField, access: AccessPattern) -> float:
    """Samples that are read close together share their tiles: those of a block, or else each alone."""
    if group.slots == len(field.tiles) or access.block_edges is None or access.pattern == "in order":
        return 0
    edges = access.block_edges
    tiles = 0
    samples = 0
    for block in distinct(np.arange(_BLOCKS_PROBED) * (len(edges) - 1) // _BLOCKS_PROBED).tolist():
        places = np.arange(edges[block], min(edges[block + 1], edges[block] + _MOST_SAMPLES_PROBED))
        touched = _tiles_of(group, field, access, places if access.samples_at is None else access.samples_at(places))
        tiles += len(distinct(touched) if access.pattern == "blocks" else touched)
        samples += len(places)
    if access.pattern == "scattered":
        return access.samples * tiles / samples * (1 - group.slots / len(field.tiles))
    return 0 if access.samples * tiles / samples <= group.slots else access.samples * tiles / samples


def _tiles_of(group: CacheGroup, field: VolumeField, access: AccessPattern, samples: Ints) -> Ints:
    boxes = (boxes_of(request, np.arange(request.starts.size)) for request in requests_of(group, access, samples))
    return np.concatenate([field.tiles.touched(each)[1] for each in boxes])
