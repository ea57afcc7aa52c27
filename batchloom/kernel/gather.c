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

/* An array in memory that spans point into. */
typedef struct {
    const uint8_t *data;
    int64_t rows, stride;
} RowArray;

typedef struct {
    const Span *spans;
    int64_t span_count;
    const RowArray *sources;
    int64_t source_count;
} SpanTable;

/* Where some consecutive rows lie. `rows` is 0 if they are not in memory. */
typedef struct {
    const uint8_t *data;
    int64_t rows, stride;
} RowRun;

/* The rows from `row` to the end of a span. */
static inline RowRun find_in(const SpanTable *table, int64_t number, int64_t row)
{
    RowRun absent = {NULL, 0, 0};
    if (number < 0 || number >= table->span_count)
        return absent;
    const Span *span = &table->spans[number];
    /* Another thread publishes a span by setting its position, once it has loaded the rows. */
    int64_t position = __atomic_load_n(&span->position, __ATOMIC_ACQUIRE);
    if (position < 0 || span->first < 0 || row < span->first || row >= span->stop)
        return absent;
    if (span->source < 0 || span->source >= table->source_count)
        return absent;
    const RowArray *source = &table->sources[span->source];
    if (position > source->rows || span->stop - span->first > source->rows - position)
        return absent;
    const uint8_t *data = source->data + (position + (row - span->first)) * source->stride;
    return (RowRun){data, span->stop - row, source->stride};
}

static inline RowRun search(const SpanTable *table, int64_t row)
{
    int64_t columns = sizeof(Span) / sizeof(int64_t);
    return find_in(table, last_at_most(&table->spans->first, table->span_count, columns, row), row);
}

static inline void prefetch(RowRun found, int64_t bytes)
{
    if (found.rows)
        for (int64_t at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(found.data + at);
}

static inline void copy_rows(uint8_t *out, RowRun found, int64_t rows, int64_t row_bytes)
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

/* Copy `real` rows from `start`, which may go on in later spans unless the run must lie in one. */
static inline bool copy_run(const SpanTable *table, RowRun found, bool in_one_span, int64_t start, int64_t real,
                            int64_t row_bytes, uint8_t *out)
{
    int64_t copied = 0;
    while (found.rows) {
        int64_t rows = smaller(found.rows, real - copied);
        copy_rows(out + copied * row_bytes, found, rows, row_bytes);
        copied += rows;
        if (copied == real || in_one_span)
            break;
        found = search(table, start + copied);
    }
    return copied == real;
}

/* Fill `out` with `length` rows from each start that is not yet `done`, and return how many are still missing.
 * `valid` and `block_ids` may be NULL.
 */
EXPORTED int64_t batchloom_gather(const Span *spans, int64_t span_count, const RowArray *sources, int64_t source_count,
                                  const int64_t *starts, const int64_t *valid, const int64_t *block_ids, int64_t count,
                                  int64_t length, int64_t row_bytes, uint8_t *out, uint8_t *done)
{
    SpanTable table = {spans, span_count, sources, source_count};
    int64_t run_bytes = length * row_bytes;
    int64_t prefetched = smaller(run_bytes, PREFETCH_BYTES);
    int64_t missing = 0;
    RowRun ahead[LOOKAHEAD];
    for (int64_t next = 0; next < count + LOOKAHEAD; next++) {
        RowRun *found = &ahead[next % LOOKAHEAD];
        int64_t run = next - LOOKAHEAD;
        if (run >= 0 && !done[run]) {
            int64_t real = valid ? valid[run] : length;
            uint8_t *target = out + run * run_bytes;
            bool in_one_span = block_ids != NULL;
            bool is_sound = real >= 1 && real <= length;
            if (is_sound && copy_run(&table, *found, in_one_span, starts[run], real, row_bytes, target)) {
                for (int64_t row = real; row < length; row++)
                    memcpy(target + row * row_bytes, target + (real - 1) * row_bytes, row_bytes);
                done[run] = true;
            } else {
                missing++;
            }
        }
        if (next < count) {
            *found = block_ids ? find_in(&table, block_ids[next], starts[next]) : search(&table, starts[next]);
            prefetch(*found, prefetched);
        }
    }
    return missing;
}
