/* Undoing one filter of one chunk. */
#include "kernel.h"

#include <limits.h>
#include <string.h>

/* libdeflate's results. */
enum { INFLATED = 0, OUTPUT_SHORT = 2, OUTPUT_LONG = 3 };

#define LZF_LONGEST_LITERAL 32
#define LZF_COPY 16 /* one vector register on any CPU */
#define LZ4_HEADER_BYTES 12
#define BLOSC_HEADER_BYTES 16
#define BLOSC_SMALLEST_BLOCK_LIMIT 65536
#define FLETCHER_WORDS_AT_A_TIME 65536 /* the sums stay far below 64 bits */

static uint32_t little_endian_32(const uint8_t *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static uint32_t big_endian_32(const uint8_t *bytes)
{
    return bytes[3] | (uint32_t)bytes[2] << 8 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[0] << 24;
}

static Status inflate(Decoders *decoders, Step step, const uint8_t *in, int64_t in_size, uint8_t *out, int64_t out_size,
                      int64_t checksum)
{
    const Libraries *libraries = decoders->libraries;
    if (!libraries->new_inflater)
        return BAD_PLAN;
    if (!decoders->inflater)
        decoders->inflater = libraries->new_inflater();
    if (!decoders->inflater)
        return NO_MEMORY;
    int result = step == ZLIB ? libraries->inflate_zlib(decoders->inflater, in, in_size, out, out_size, NULL)
                              : libraries->inflate_raw(decoders->inflater, in, in_size, out, out_size, NULL);
    if (result == OUTPUT_SHORT || result == OUTPUT_LONG)
        return WRONG_SIZE;
    if (result != INFLATED)
        return BAD_STREAM;
    if (step == DEFLATE && libraries->crc32(0, out, out_size) != checksum)
        return BAD_CHECKSUM;
    return OK;
}

/* Repeat `length` bytes from `distance` back. With room to spare it copies whole registers, and overshoots. */
static inline void copy_match(uint8_t *out, int64_t distance, int64_t length, int64_t room)
{
    const uint8_t *earlier = out - distance;
    bool roomy = room >= length + LZF_COPY;
    if (roomy && distance >= LZF_COPY) {
        for (int64_t at = 0; at < length; at += LZF_COPY)
            memcpy(out + at, earlier + at, LZF_COPY);
    } else if (roomy && distance == 1) {
        uint8_t repeated = *earlier;
        for (int64_t at = 0; at < length; at += LZF_COPY)
            memset(out + at, repeated, LZF_COPY);
    } else {
        for (int64_t at = 0; at < length; at++)
            out[at] = earlier[at];
    }
}

/* A control byte under 32 starts a literal. Any other holds a match's length and the top of its distance. */
static Status decompress_lzf(const uint8_t *in, int64_t in_size, uint8_t *out, int64_t out_size)
{
    const uint8_t *in_end = in + in_size;
    const uint8_t *out_start = out;
    const uint8_t *out_end = out + out_size;
    while (in < in_end) {
        int64_t control = *in++;
        int64_t left = in_end - in;
        int64_t room = out_end - out;
        if (control < LZF_LONGEST_LITERAL) {
            int64_t length = control + 1;
            if (left >= LZF_LONGEST_LITERAL && room >= LZF_LONGEST_LITERAL)
                memcpy(out, in, LZF_LONGEST_LITERAL);
            else if (length > left)
                return BAD_STREAM;
            else if (length > room)
                return WRONG_SIZE;
            else
                memcpy(out, in, length);
            in += length;
            out += length;
            continue;
        }
        int64_t length = control >> 5;
        bool extended = length == 7;
        if (left < (extended ? 2 : 1))
            return BAD_STREAM;
        if (extended)
            length += *in++;
        length += 2;
        int64_t distance = ((control & 31) << 8) + *in++ + 1;
        if (distance > out - out_start)
            return BAD_STREAM;
        if (length > room)
            return WRONG_SIZE;
        copy_match(out, distance, length, room);
        out += length;
    }
    return out == out_end ? OK : WRONG_SIZE;
}

static Status decompress_zstd(Decoders *decoders, const uint8_t *in, int64_t in_size, uint8_t *out, int64_t out_size)
{
    const Libraries *libraries = decoders->libraries;
    if (!libraries->new_zstd)
        return BAD_PLAN;
    if (!decoders->zstd)
        decoders->zstd = libraries->new_zstd();
    if (!decoders->zstd)
        return NO_MEMORY;
    size_t written = libraries->decompress_zstd(decoders->zstd, out, out_size, in, in_size);
    if (written > (size_t)out_size) /* errors are the largest numbers */
        return BAD_STREAM;
    return written == (size_t)out_size ? OK : WRONG_SIZE;
}

/* HDF5's LZ4 filter: the total size, the size of a block, then each block behind its stored size. */
static Status decompress_lz4(const Libraries *libraries, const uint8_t *in, int64_t in_size, uint8_t *out,
                             int64_t out_size)
{
    if (!libraries->decompress_lz4)
        return BAD_PLAN;
    if (in_size < LZ4_HEADER_BYTES)
        return BAD_STREAM;
    uint64_t total = (uint64_t)big_endian_32(in) << 32 | big_endian_32(in + 4);
    int64_t block = big_endian_32(in + 8);
    if (total != (uint64_t)out_size || !block)
        return WRONG_SIZE;
    int64_t at = LZ4_HEADER_BYTES;
    for (int64_t start = 0; start < out_size; start += block) {
        if (in_size - at < 4)
            return BAD_STREAM;
        int64_t stored = big_endian_32(in + at);
        int64_t length = smaller(block, out_size - start);
        at += 4;
        if (stored > in_size - at || stored > INT_MAX || length > INT_MAX)
            return BAD_STREAM;
        if (stored == length) /* kept raw, since it did not shrink */
            memcpy(out + start, in + at, length);
        else if (libraries->decompress_lz4(in + at, out + start, (int)stored, (int)length) != length)
            return BAD_STREAM;
        at += stored;
    }
    return OK;
}

static Status decompress_blosc(const Libraries *libraries, const uint8_t *in, int64_t in_size, uint8_t *out,
                               int64_t out_size)
{
    if (!libraries->decompress_blosc)
        return BAD_PLAN;
    if (in_size < BLOSC_HEADER_BYTES)
        return BAD_STREAM;
    /* Blosc trusts its header and would read past the buffer. */
    int64_t decoded = little_endian_32(in + 4);
    int64_t block = little_endian_32(in + 8);
    int64_t stored = little_endian_32(in + 12);
    if (decoded != out_size || stored < BLOSC_HEADER_BYTES || stored > in_size)
        return WRONG_SIZE;
    if (!block || (block > out_size && block > BLOSC_SMALLEST_BLOCK_LIMIT))
        return WRONG_SIZE;
    return libraries->decompress_blosc(in, out, out_size, 1) == out_size ? OK : BAD_STREAM;
}

Status decompress(Decoders *decoders, Step step, const uint8_t *in, int64_t in_size, uint8_t *out, int64_t out_size,
                  int64_t checksum)
{
    switch (step) {
    case ZLIB:
    case DEFLATE:
        return inflate(decoders, step, in, in_size, out, out_size, checksum);
    case LZF:
        return decompress_lzf(in, in_size, out, out_size);
    case ZSTD:
        return decompress_zstd(decoders, in, in_size, out, out_size);
    case LZ4:
        return decompress_lz4(decoders->libraries, in, in_size, out, out_size);
    case BLOSC:
        return decompress_blosc(decoders->libraries, in, in_size, out, out_size);
    default:
        return BAD_PLAN;
    }
}

void free_decoders(Decoders *decoders)
{
    if (decoders->inflater)
        decoders->libraries->free_inflater(decoders->inflater);
    if (decoders->zstd)
        decoders->libraries->free_zstd(decoders->zstd);
}

/* The remainder of 65535, but a multiple other than 0 gives 65535, as HDF5's end-around carry does. */
static uint64_t folded(uint64_t sum) { return sum ? (sum - 1) % 65535 + 1 : 0; }

/* The last four bytes are the checksum of the others, summed as big-endian words. */
Status check_fletcher32(const uint8_t *data, int64_t size)
{
    if (size <= 4)
        return WRONG_SIZE;
    int64_t length = size - 4;
    int64_t words = length / 2;
    uint64_t sum = 0;
    uint64_t sum_of_sums = 0;
    for (int64_t first = 0; first < words; first += FLETCHER_WORDS_AT_A_TIME) {
        int64_t stop = smaller(words, first + FLETCHER_WORDS_AT_A_TIME);
        for (int64_t word = first; word < stop; word++) {
            sum += (uint32_t)data[2 * word] << 8 | data[2 * word + 1];
            sum_of_sums += sum;
        }
        sum = folded(sum);
        sum_of_sums = folded(sum_of_sums);
    }
    if (length % 2) {
        sum += (uint32_t)data[length - 1] << 8;
        sum_of_sums += sum;
    }
    uint64_t checksum = folded(sum_of_sums) << 16 | folded(sum);
    return checksum == little_endian_32(data + length) ? OK : BAD_CHECKSUM;
}

static inline void interleave(const uint8_t *restrict in, uint8_t *restrict out, int64_t count, int64_t width)
{
    for (int64_t element = 0; element < count; element++)
        for (int64_t plane = 0; plane < width; plane++)
            out[element * width + plane] = in[plane * count + element];
}

void unshuffle(const uint8_t *in, uint8_t *out, int64_t size, int64_t width)
{
    int64_t count = size / width;
    /* With a constant width the compiler vectorises the loop. */
    switch (width) {
    case 1:
        memcpy(out, in, count);
        break;
    case 2:
        interleave(in, out, count, 2);
        break;
    case 4:
        interleave(in, out, count, 4);
        break;
    case 8:
        interleave(in, out, count, 8);
        break;
    default:
        interleave(in, out, count, width);
    }
    /* Bytes past the last whole element are stored as they are. */
    memcpy(out + count * width, in + count * width, size - count * width);
}
