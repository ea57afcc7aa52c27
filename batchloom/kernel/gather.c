/* Copying scattered rows, or runs of rows, from memory into a batch. */
#include "kernel.h"

#include <string.h>

#define LOOKAHEAD 8        /* runs that are looked up, and asked of the memory, before they are copied */
#define PREFETCH_BYTES 1024 /* after this much of a run, the CPU's own prefetcher has taken over */
#define CACHE_LINE 64

/* One row of a table of spans. tables.py explains the columns. */
typedef struct {
    int64_t first, stop, source, position;
} Span;

typedef struct {
    const uint8_t *data;
    int64_t rows, stride;
} Rows;

typedef struct {
    const Span *spans;
    int64_t span_count;
    const Rows *sources;
    int64_t source_count;
} Shelf;

/* Where some consecutive rows lie. `rows` is 0 if they are not in memory. */
typedef struct {
    const uint8_t *data;
    int64_t rows, stride;
} Found;

/* The rows from `row` to the end of a span. */
static inline Found find_in(const Shelf *shelf, int64_t number, int64_t row)
{
    Found absent = {NULL, 0, 0};
    if (number < 0 || number >= shelf->span_count)
        return absent;
    const Span *span = &shelf->spans[number];
    /* Another thread publishes a span by setting its position, once it has loaded the rows. */
    int64_t position = __atomic_load_n(&span->position, __ATOMIC_ACQUIRE);
    if (position < 0 || span->first < 0 || row < span->first || row >= span->stop)
        return absent;
    if (span->source < 0 || span->source >= shelf->source_count)
        return absent;
    const Rows *source = &shelf->sources[span->source];
    if (position > source->rows || span->stop - span->first > source->rows - position)
        return absent;
    const uint8_t *data = source->data + (position + (row - span->first)) * source->stride;
    return (Found){data, span->stop - row, source->stride};
}

static inline Found search(const Shelf *shelf, int64_t row)
{
    int64_t columns = sizeof(Span) / sizeof(int64_t);
    return find_in(shelf, last_at_most(&shelf->spans->first, shelf->span_count, columns, row), row);
}

static inline void prefetch(Found found, int64_t bytes)
{
    if (found.rows)
        for (int64_t at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(found.data + at);
}

static inline void copy_rows(uint8_t *out, Found found, int64_t rows, int64_t row_bytes)
{
    int64_t bytes = rows * row_bytes;
    if (rows > 1 && found.stride != row_bytes) {
        for (int64_t row = 0; row < rows; row++)
            memcpy(out + row * row_bytes, found.data + row * found.stride, row_bytes);
    } else if (bytes == 8) { /* labels, without a call */
        memcpy(out, found.data, 8);
    } else if (bytes == 4) {
        memcpy(out, found.data, 4);
    } else {
        memcpy(out, found.data, bytes);
    }
}

/* Copy `real` rows from `start`, which may go on in later spans unless the run has a home. */
static inline bool copy_run(const Shelf *shelf, Found found, bool has_home, int64_t start, int64_t real,
                            int64_t row_bytes, uint8_t *out)
{
    int64_t copied = 0;
    while (found.rows) {
        int64_t rows = smaller(found.rows, real - copied);
        copy_rows(out + copied * row_bytes, found, rows, row_bytes);
        copied += rows;
        if (copied == real || has_home)
            break;
        found = search(shelf, start + copied);
    }
    return copied == real;
}

/* Fill `out` with `length` rows from each start that is not yet `done`, and return how many are still missing.
 * `valid` and `homes` may be NULL.
 */
EXPORTED int64_t batchloom_gather(const Span *spans, int64_t span_count, const Rows *sources, int64_t source_count,
                                  const int64_t *starts, const int64_t *valid, const int64_t *homes, int64_t count,
                                  int64_t length, int64_t row_bytes, uint8_t *out, uint8_t *done)
{
    Shelf shelf = {spans, span_count, sources, source_count};
    int64_t run_bytes = length * row_bytes;
    int64_t prefetched = smaller(run_bytes, PREFETCH_BYTES);
    int64_t missing = 0;
    Found ahead[LOOKAHEAD];
    for (int64_t next = 0; next < count + LOOKAHEAD; next++) {
        Found *found = &ahead[next % LOOKAHEAD];
        int64_t run = next - LOOKAHEAD;
        if (run >= 0 && !done[run]) {
            int64_t real = valid ? valid[run] : length;
            uint8_t *target = out + run * run_bytes;
            if (real >= 1 && real <= length && copy_run(&shelf, *found, homes, starts[run], real, row_bytes, target)) {
                for (int64_t row = real; row < length; row++)
                    memcpy(target + row * row_bytes, target + (real - 1) * row_bytes, row_bytes);
                done[run] = true;
            } else {
                missing++;
            }
        }
        if (next < count) {
            *found = homes ? find_in(&shelf, homes[next], starts[next]) : search(&shelf, starts[next]);
            prefetch(*found, prefetched);
        }
    }
    return missing;
}
