/* From positions in an epoch to places in its listing. sampling/frozen.py defines every bit of the result. */
#include "kernel.h"

#define GROUP 64 /* positions that take each step together, so that their multiplications overlap */
#define ROUNDS 8

static const uint64_t INCREMENT = UINT64_C(0x9E3779B97F4A7C15);
static const uint64_t FIRST_MULTIPLIER = UINT64_C(0xBF58476D1CE4E5B9);
static const uint64_t SECOND_MULTIPLIER = UINT64_C(0x94D049BB133111EB);

/* From `start` on, the stream holds places `first` to `first + size`, permuted by `key`. */
typedef struct {
    int64_t start, first, size, key;
} Block;

/* A value on its way through the Feistel network. */
typedef struct {
    uint64_t high, low, high_size, low_bits, key;
} Halves;

static inline uint64_t round_hash(uint64_t half, uint64_t key, uint64_t round)
{
    uint64_t mixed = (half + key + round * INCREMENT) * FIRST_MULTIPLIER;
    return (mixed ^ mixed >> 32) * SECOND_MULTIPLIER >> 32;
}

static inline Halves split(uint64_t value, const Block *block)
{
    uint64_t largest = block->size - 1;
    uint64_t bits = 64 - __builtin_clzll(largest | 1);
    uint64_t low_bits = bits / 2 > 2 ? bits / 2 : 2;
    uint64_t high_size = (largest >> low_bits) + 1;
    return (Halves){
        .high = value >> low_bits,
        .low = value & ((UINT64_C(1) << low_bits) - 1),
        .high_size = high_size > 4 ? high_size : 4,
        .low_bits = low_bits,
        .key = block->key,
    };
}

static inline uint64_t joined(const Halves *value) { return value->high << value->low_bits | value->low; }

static void feistel(Halves *values, int64_t count)
{
    for (uint64_t round = 0; round < ROUNDS; round += 2) {
        for (Halves *value = values; value < values + count; value++)
            value->low ^= round_hash(value->high, value->key, round) & ((UINT64_C(1) << value->low_bits) - 1);
        for (Halves *value = values; value < values + count; value++) {
            uint64_t high = value->high + (round_hash(value->low, value->key, round + 1) * value->high_size >> 32);
            value->high = high >= value->high_size ? high - value->high_size : high;
        }
    }
}

/* The block that holds each offset. All searches advance together, so that their loads overlap. */
static void find_blocks(const Block *blocks, int64_t block_count, const int64_t *offsets, int64_t count,
                        const Block **found)
{
    for (int64_t at = 0; at < count; at++)
        found[at] = blocks;
    for (int64_t left = block_count; left > 1; left -= left / 2)
        for (int64_t at = 0; at < count; at++)
            found[at] += found[at][left / 2].start <= offsets[at] ? left / 2 : 0;
}

/* The stream of `length` places is turned by `shift` and cut into `lanes`, and each block in it is permuted. */
EXPORTED int64_t batchloom_order(const Block *blocks, int64_t block_count, int64_t length, int64_t lanes, int64_t shift,
                                 const int64_t *positions, int64_t count, int64_t *out)
{
    if (block_count < 1 || lanes < 1 || shift < 0 || shift >= length || length > INT64_MAX / 2)
        return BAD_PLAN;
    int64_t shortest_lane = length / lanes;
    int64_t longer_lanes = length % lanes;
    for (int64_t first = 0; first < count; first += GROUP) {
        int64_t group = smaller(GROUP, count - first);
        int64_t offsets[GROUP];
        const Block *found[GROUP];
        Halves values[GROUP];
        for (int64_t at = 0; at < group; at++) {
            int64_t position = positions[first + at];
            if (position < 0 || position >= length)
                return BAD_PLAN;
            int64_t lane = position % lanes;
            int64_t offset = lane * shortest_lane + smaller(lane, longer_lanes) + position / lanes + shift;
            offsets[at] = offset >= length ? offset - length : offset;
        }
        find_blocks(blocks, block_count, offsets, group, found);
        for (int64_t at = 0; at < group; at++) {
            const Block *block = found[at];
            if (block->start < 0 || offsets[at] < block->start || offsets[at] - block->start >= block->size)
                return BAD_PLAN;
            values[at] = split(offsets[at] - block->start, block);
        }
        feistel(values, group);
        for (int64_t at = 0; at < group; at++) {
            while (joined(&values[at]) >= (uint64_t)found[at]->size) /* the network's domain is a little larger */
                feistel(&values[at], 1);
            out[first + at] = (int64_t)((uint64_t)found[at]->first + joined(&values[at]));
        }
    }
    return OK;
}
