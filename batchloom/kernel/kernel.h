/* The compiled kernel: load, gather and order. native.py mirrors these types, and twin.py does the same in NumPy.
 *
 * It knows nothing of Python, so no call holds the GIL. Only the sizes of buffers are trusted: every offset and
 * length that comes from a file or a table is checked against them.
 */
#ifndef BATCHLOOM_KERNEL_H
#define BATCHLOOM_KERNEL_H

#define _FILE_OFFSET_BITS 64
#define _POSIX_C_SOURCE 200809L

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* Raise it with any change to an exported function or type, so that a stale build is never called. */
#define INTERFACE_VERSION 1

typedef enum {
    OK,
    READ_FAILED,
    FILE_ENDS,
    BAD_STREAM,
    WRONG_SIZE,
    BAD_CHECKSUM,
    BAD_PLAN,
    NO_MEMORY,
} Status;

typedef enum {
    ZLIB = 1,
    SHUFFLE,
    FLETCHER32,
    LZF,
    DEFLATE,
    ZSTD,
    LZ4,
    BLOSC,
} Step;

/* Functions of libraries that Python has loaded. Each is NULL until it has been found. */
typedef struct {
    void *(*new_inflater)(void);
    void (*free_inflater)(void *);
    int (*inflate_zlib)(void *, const void *, size_t, void *, size_t, size_t *);
    int (*inflate_raw)(void *, const void *, size_t, void *, size_t, size_t *);
    uint32_t (*crc32)(uint32_t, const void *, size_t);
    void *(*new_zstd)(void);
    size_t (*free_zstd)(void *);
    size_t (*decompress_zstd)(void *, void *, size_t, const void *, size_t);
    int (*decompress_lz4)(const void *, void *, int, int);
    int (*decompress_blosc)(const void *, void *, size_t, int);
} Libraries;

/* The libraries' working memory, made on first use and kept for one load. */
typedef struct {
    const Libraries *libraries;
    void *inflater;
    void *zstd;
} Decoders;

/* Fill all of `out` from `in`. `checksum` is the CRC of a raw deflate stream's output. */
Status decompress(Decoders *decoders, Step step, const uint8_t *in, int64_t in_size, uint8_t *out, int64_t out_size,
                  int64_t checksum);
Status check_fletcher32(const uint8_t *data, int64_t size);
void unshuffle(const uint8_t *in, uint8_t *out, int64_t size, int64_t width);
void free_decoders(Decoders *decoders);

static inline int64_t smaller(int64_t left, int64_t right) { return left < right ? left : right; }

/* The last of `count` increasing values, `stride` apart, that is at most `wanted`; the first if none is. */
static inline int64_t last_at_most(const int64_t *values, int64_t count, int64_t stride, int64_t wanted)
{
    int64_t found = 0;
    while (count > 1) {
        int64_t half = count / 2;
        found = values[(found + half) * stride] <= wanted ? found + half : found;
        count -= half;
    }
    return found;
}

#endif
