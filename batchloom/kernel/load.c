/* Carrying out a read plan: read each entry's bytes, undo their filters, and copy a box of them into place. */
#include "kernel.h"

#include <errno.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_AXES 32
#define MAX_STEPS 7
#define CHECKSUM_BYTES 4
#define JOINED_READ_BYTES (256 * 1024) /* neighbours are read together up to this size, which stays in cache */
#define DIRECT_READ_BYTES 4096         /* from here on, a read of its own costs less than a second copy */
#define LARGEST_READ_BYTES (1 << 30)   /* some systems refuse a read of 2 GiB */
#define SHORT_AXIS 8                   /* too short to be the inner loop */

typedef struct {
    int64_t extent, source_stride, target_stride;
} Axis;

/* One row of a plan. tables.py explains the columns. */
typedef struct {
    int64_t source, offset, size;
    int64_t codec, decoded_size, element_size, checksum;
    int64_t source_start, target, target_start, run;
    Axis axes[];
} Entry;

/* Memory, or an open file where `data` is NULL. */
typedef struct {
    uint8_t *data;
    int64_t size;
    int64_t descriptor;
} Buffer;

typedef struct {
    int64_t entry, step, error_number;
    int64_t bytes_read, bytes_decoded, read_nanoseconds, decode_nanoseconds;
} Report;

/* A strided copy in as few axes as can be. */
typedef struct {
    int64_t run, count;
    Axis axes[MAX_AXES];
} Box;

/* The state of one call of batchloom_load. */
typedef struct {
    const int64_t *plan;
    int64_t count, axes;
    const Buffer *sources, *targets;
    int64_t source_count, target_count;
    uint8_t *scratch; /* the window, then two buffers for the steps of decoding to take turns in */
    int64_t window_room, step_room;
    int64_t window_source, window_offset, window_size; /* the bytes that the window holds */
    const Entry *decoded_entry;                        /* the last chunk, which the next entry may want too */
    const uint8_t *decoded;
    Decoders decoders;
    Report *report;
} Load;

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static const Entry *entry_at(const Load *load, int64_t number)
{
    int64_t columns = (sizeof(Entry) + load->axes * sizeof(Axis)) / sizeof(int64_t);
    return (const Entry *)(load->plan + number * columns);
}

static bool within(int64_t start, int64_t length, int64_t size)
{
    return start >= 0 && length >= 0 && start <= size && length <= size - start;
}

static bool same_chunk(const Entry *one, const Entry *other)
{
    return !memcmp(one, other, offsetof(Entry, source_start));
}

/* Add how far an axis reaches from its first element. False if that is negative or overflows. */
static bool add_reach(int64_t *reach, int64_t extent, int64_t stride)
{
    int64_t more;
    return stride >= 0 && !__builtin_mul_overflow(extent - 1, stride, &more) &&
           !__builtin_add_overflow(*reach, more, reach);
}

/* Whether all that an entry names lies inside the buffers. Nothing below checks again. */
static bool is_sound(const Load *load, const Entry *entry)
{
    if (entry->source < 0 || entry->source >= load->source_count)
        return false;
    if (entry->target < 0 || entry->target >= load->target_count)
        return false;
    if (!within(entry->offset, entry->size, load->sources[entry->source].size) || entry->run < 1)
        return false;
    int64_t source_reach = entry->run;
    int64_t target_reach = entry->run;
    int64_t copied = entry->run;
    for (int64_t at = 0; at < load->axes; at++) {
        Axis axis = entry->axes[at];
        if (axis.extent < 1 || __builtin_mul_overflow(copied, axis.extent, &copied))
            return false;
        if (!add_reach(&source_reach, axis.extent, axis.source_stride))
            return false;
        if (!add_reach(&target_reach, axis.extent, axis.target_stride))
            return false;
    }
    if (entry->codec && (entry->codec < 0 || entry->codec >> 8 * MAX_STEPS || entry->element_size < 1))
        return false;
    if (entry->codec && !within(CHECKSUM_BYTES * MAX_STEPS, entry->decoded_size, load->step_room))
        return false;
    int64_t available = entry->codec ? entry->decoded_size : entry->size;
    return copied <= target_reach && within(entry->source_start, source_reach, available) &&
           within(entry->target_start, target_reach, load->targets[entry->target].size);
}

/* Merge the axes that are one run on both sides, and make a long axis the inner loop. */
static void simplify(const Entry *entry, int64_t axes, Box *box)
{
    box->run = entry->run;
    box->count = 0;
    for (int64_t at = axes - 1; at >= 0; at--) { /* the innermost axis comes first in a box */
        Axis axis = entry->axes[at];
        if (axis.extent == 1)
            continue;
        if (!box->count && axis.source_stride == box->run && axis.target_stride == box->run)
            box->run *= axis.extent;
        else
            box->axes[box->count++] = axis;
    }
    for (int64_t at = 1; at < box->count && box->axes[0].extent < SHORT_AXIS; at++) {
        if (box->axes[at].extent > box->axes[0].extent) {
            Axis shorter = box->axes[0];
            box->axes[0] = box->axes[at];
            box->axes[at] = shorter;
        }
    }
}

static inline void copy_runs(const uint8_t *from, uint8_t *to, Axis axis, int64_t run)
{
    for (int64_t at = 0; at < axis.extent; at++)
        memcpy(to + at * axis.target_stride, from + at * axis.source_stride, run);
}

static void copy_box(const uint8_t *from, uint8_t *to, const Box *box, int64_t axes)
{
    if (!axes) {
        memcpy(to, from, box->run);
        return;
    }
    Axis axis = box->axes[axes - 1];
    if (axes > 1) {
        for (int64_t at = 0; at < axis.extent; at++)
            copy_box(from + at * axis.source_stride, to + at * axis.target_stride, box, axes - 1);
        return;
    }
    /* With a constant size each copy is one instruction. */
    switch (box->run) {
    case 1:
        copy_runs(from, to, axis, 1);
        break;
    case 2:
        copy_runs(from, to, axis, 2);
        break;
    case 4:
        copy_runs(from, to, axis, 4);
        break;
    case 8:
        copy_runs(from, to, axis, 8);
        break;
    case 16:
        copy_runs(from, to, axis, 16);
        break;
    default:
        copy_runs(from, to, axis, box->run);
    }
}

static int64_t box_bytes(const Box *box)
{
    int64_t bytes = box->run;
    for (int64_t at = 0; at < box->count; at++)
        bytes *= box->axes[at].extent;
    return bytes;
}

static Status read_fully(Load *load, int64_t source, int64_t offset, int64_t size, uint8_t *out)
{
    int64_t started = nanoseconds();
    for (int64_t done = 0; done < size;) {
        int descriptor = (int)load->sources[source].descriptor;
        ssize_t got = pread(descriptor, out + done, smaller(size - done, LARGEST_READ_BYTES), offset + done);
        if (got > 0) {
            done += got;
        } else if (!got) {
            return FILE_ENDS;
        } else if (errno != EINTR) {
            load->report->error_number = errno;
            return READ_FAILED;
        }
    }
    load->report->bytes_read += size;
    load->report->read_nanoseconds += nanoseconds() - started;
    return OK;
}

/* How many bytes to read for an entry, so that they serve its near neighbours in the file too. */
static int64_t joined_size(const Load *load, int64_t number)
{
    const Entry *first = entry_at(load, number);
    int64_t most = smaller(JOINED_READ_BYTES, load->window_room);
    most = smaller(most, load->sources[first->source].size - first->offset);
    int64_t size = first->size;
    while (++number < load->count) {
        const Entry *next = entry_at(load, number);
        if (next->source != first->source || next->offset < first->offset)
            break;
        int64_t start = next->offset - first->offset;
        if (!within(start, next->size, most) || start - size > next->size / 2)
            break;
        if (start + next->size > size)
            size = start + next->size;
    }
    return size;
}

static bool in_window(const Load *load, const Entry *entry)
{
    return entry->source == load->window_source &&
           within(entry->offset - load->window_offset, entry->size, load->window_size);
}

/* Point at an entry's bytes as they are stored, reading them into the window if need be. */
static Status stored_bytes(Load *load, int64_t number, const uint8_t **stored)
{
    const Entry *entry = entry_at(load, number);
    const uint8_t *memory = load->sources[entry->source].data;
    if (memory) {
        *stored = memory + entry->offset;
        return OK;
    }
    if (!in_window(load, entry)) {
        if (entry->size > load->window_room)
            return BAD_PLAN;
        load->decoded_entry = NULL; /* with only a checksum to undo, it lay in the window */
        load->window_source = entry->source;
        load->window_offset = entry->offset;
        load->window_size = joined_size(load, number);
        Status status = read_fully(load, entry->source, entry->offset, load->window_size, load->scratch);
        if (status)
            return status;
    }
    *stored = load->scratch + (entry->offset - load->window_offset);
    return OK;
}

static int64_t checksum_bytes(int64_t codec)
{
    int64_t bytes = 0;
    for (; codec; codec >>= 8)
        if ((codec & 255) == FLETCHER32)
            bytes += CHECKSUM_BYTES;
    return bytes;
}

/* Undo the steps of an entry's codec, lowest byte first. If `destination` is given, the last step may write there. */
static Status decode(Load *load, const Entry *entry, uint8_t *destination, const uint8_t **data)
{
    uint8_t *spare = load->scratch + load->window_room;
    uint8_t *other_spare = spare + load->step_room;
    int64_t size = entry->size;
    for (int64_t codec = entry->codec; codec; codec >>= 8) {
        Step step = codec & 255;
        int64_t later = codec >> 8;
        load->report->step = step;
        if (step == FLETCHER32) {
            Status status = check_fletcher32(*data, size);
            if (status)
                return status;
            size -= CHECKSUM_BYTES;
            continue;
        }
        uint8_t *out = destination && !later ? destination : spare;
        if (step == SHUFFLE) {
            if (later ? size > load->step_room : size != entry->decoded_size)
                return WRONG_SIZE;
            unshuffle(*data, out, size, entry->element_size);
        } else {
            int64_t expected = entry->decoded_size + checksum_bytes(later);
            Status status = decompress(&load->decoders, step, *data, size, out, expected, entry->checksum);
            if (status)
                return status;
            size = expected;
        }
        *data = out;
        spare = other_spare;
        other_spare = out;
    }
    load->report->bytes_decoded += size;
    return size == entry->decoded_size ? OK : WRONG_SIZE;
}

static Status load_plain(Load *load, int64_t number, const Box *box, uint8_t *target)
{
    const Entry *entry = entry_at(load, number);
    bool in_memory = load->sources[entry->source].data;
    if (!in_memory && !box->count && box->run >= DIRECT_READ_BYTES && !in_window(load, entry))
        return read_fully(load, entry->source, entry->offset + entry->source_start, box->run, target);
    const uint8_t *stored;
    Status status = stored_bytes(load, number, &stored);
    if (status)
        return status;
    copy_box(stored + entry->source_start, target, box, box->count);
    if (in_memory)
        load->report->bytes_read += box_bytes(box);
    return OK;
}

static Status load_encoded(Load *load, int64_t number, const Box *box, uint8_t *target)
{
    const Entry *entry = entry_at(load, number);
    if (!load->decoded_entry || !same_chunk(entry, load->decoded_entry)) {
        bool wanted_again = number + 1 < load->count && same_chunk(entry, entry_at(load, number + 1));
        bool whole = !box->count && box->run == entry->decoded_size;
        const uint8_t *data;
        Status status = stored_bytes(load, number, &data);
        if (!status)
            status = decode(load, entry, whole && !wanted_again ? target : NULL, &data);
        if (status)
            return status;
        if (load->sources[entry->source].data)
            load->report->bytes_read += entry->size;
        load->decoded = data;
        load->decoded_entry = data == target ? NULL : entry;
        if (data == target)
            return OK;
    }
    copy_box(load->decoded + entry->source_start, target, box, box->count);
    return OK;
}

static Status load_entry(Load *load, int64_t number)
{
    const Entry *entry = entry_at(load, number);
    if (!is_sound(load, entry))
        return BAD_PLAN;
    Box box;
    simplify(entry, load->axes, &box);
    uint8_t *target = load->targets[entry->target].data + entry->target_start;
    return entry->codec ? load_encoded(load, number, &box, target) : load_plain(load, number, &box, target);
}

/* `scratch` has `window_room + 2 * step_room` bytes. A failure ends the load, and `report` names its entry. */
EXPORTED int64_t batchloom_load(const int64_t *plan, int64_t count, int64_t axes, const Buffer *sources,
                                int64_t source_count, const Buffer *targets, int64_t target_count, uint8_t *scratch,
                                int64_t window_room, int64_t step_room, const Libraries *libraries, Report *report)
{
    if (axes < 0 || axes > MAX_AXES)
        return BAD_PLAN;
    Load load = {
        .plan = plan,
        .count = count,
        .axes = axes,
        .sources = sources,
        .source_count = source_count,
        .targets = targets,
        .target_count = target_count,
        .scratch = scratch,
        .window_room = window_room,
        .step_room = step_room,
        .window_source = -1,
        .decoders = {.libraries = libraries},
        .report = report,
    };
    int64_t started = nanoseconds();
    Status status = OK;
    for (int64_t number = 0; number < count && !status; number++) {
        report->entry = number;
        status = load_entry(&load, number);
    }
    free_decoders(&load.decoders);
    if (report->bytes_decoded)
        report->decode_nanoseconds = nanoseconds() - started - report->read_nanoseconds;
    return status;
}

EXPORTED int64_t batchloom_interface_version(void) { return INTERFACE_VERSION; }
