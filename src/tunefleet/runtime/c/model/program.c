/* compiler/link/program.py writes the program. An instruction is its number, the counts of its
 * tensors and its sizes, the tensors' numbers, and an expression for each size. */
#include "program.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../routines/routines.h"
#include "sizes.h"

enum { STOP, CALLS, JUMP, CHECK, SET, READ, COPY, PASS_SIZES, SHAPE, WITHIN, FINITE, FLAGGED, FIRST_ROUTINE };
enum { CONSTANT = -1, SYMBOL = -2 };

static int64_t evaluate(const int64_t **word, const int64_t *symbols) {
    int64_t kind = *(*word)++;
    if (kind == CONSTANT) return *(*word)++;
    if (kind == SYMBOL) return symbols[*(*word)++];
    int64_t left = evaluate(word, symbols);
    return sizes_apply(kind, left, evaluate(word, symbols));
}

static const char *check(const Run *run, int64_t value, int64_t low, int64_t high, int64_t error) {
    if (low <= value && value <= high) return NULL;
    snprintf(run->error, SIZE_ERROR_BYTES, model_error_text((uint64_t)error), (long long)value, (long long)low, (long long)high);
    return run->error;
}

const char *program_assign(const Run *run, int64_t symbol, int64_t value) {
    const SizeLimit *limit = &model()->limits[symbol - (int64_t)model()->facts->symbol_count];
    run->symbols[symbol] = value;
    return check(run, value, limit->low, limit->high, limit->error);
}

/* Without data, a tensor is on the GPU. */
static const char *load(const Run *run, const Tensor *tensor, size_t offset, void *to, size_t size) {
    if (tensor->dl.data) return memcpy(to, (char *)tensor->dl.data + offset, size), NULL;
    Tensor rest = *tensor;
    rest.offset += offset;
    return engine_read(run->engine, &rest, to, size);
}

static const char *read_size(const Run *run, const Tensor *tensor, int64_t symbol, int64_t element) {
    int64_t value = 0; /* from an int64 or a bool */
    size_t width = tensor->dl.bits / 8;
    return load(run, tensor, (size_t)element * width, &value, width) ?: program_assign(run, symbol, value);
}

static const char *copy(const Run *run, const Tensor *source, const Tensor *target, const int64_t *sizes) {
    size_t width = source->dl.bits / 8;
    size_t size = (size_t)sizes[0] * width, from = (size_t)sizes[1] * width, to = (size_t)sizes[2] * width;
    if (!size) return NULL;
    if (target->dl.data) return memmove((char *)target->dl.data + to, (char *)source->dl.data + from, size), NULL;
    void *passing = calloc(size, 1);
    Tensor rest = *target;
    rest.offset += to;
    const char *error = passing ? load(run, source, from, passing, size) ?: engine_write(run->engine, &rest, passing, size) : NO_MEMORY;
    free(passing);
    return error;
}

/* With one pair of limits, the extremes are found first, which the compiler does in vectors. */
#define CHECK_WITHIN(type)                                                                          \
    {                                                                                               \
        const type *values = data;                                                                  \
        type least = values[0], greatest = values[0];                                               \
        for (size_t at = 0; depth == 1 && at < count; at++) {                                       \
            least = values[at] < least ? values[at] : least;                                        \
            greatest = values[at] > greatest ? values[at] : greatest;                               \
        }                                                                                           \
        if (depth == 1 && limits[0] <= least && greatest <= limits[1]) count = 0;                   \
        for (size_t at = 0, pair = 0; !error && at < count; at++, pair = pair + 1 < depth ? pair + 1 : 0) \
            error = check(run, values[at], limits[2 * pair], limits[2 * pair + 1], sizes[0]);       \
    }

/* Sizes: the error, the count of values, the count of limits, and each low and high limit. */
static const char *check_within(const Run *run, const Tensor *tensor, const int64_t *sizes) {
    size_t count = (size_t)sizes[1], depth = (size_t)sizes[2], width = tensor->dl.bits / 8;
    const int64_t *limits = sizes + 3;
    if (!count) return NULL;
    void *data = tensor->dl.data ?: calloc(count, width);
    if (!data) return NO_MEMORY;
    const char *error = tensor->dl.data ? NULL : load(run, tensor, 0, data, count * width);
    if (!error && width == sizeof(int32_t)) CHECK_WITHIN(int32_t)
    else if (!error) CHECK_WITHIN(int64_t)
    if (!tensor->dl.data) free(data);
    return error;
}

/* Sizes: the error, and the count of float16 values. A GPU's kernels raise a flag instead. */
static const char *check_finite(const Run *run, const uint16_t *values, const int64_t *sizes) {
    enum { MAGNITUDE = 0x7fff, INFINITE = 0x7c00 };
    uint16_t found = 0;
    for (size_t at = 0; at < (size_t)sizes[1]; at++) found |= (values[at] & MAGNITUDE) == INFINITE;
    return check(run, found, 0, 0, sizes[0]);
}

/* The sizes are an error for each number that the flag can have, from 1 on. */
static const char *check_flag(const Run *run, const int64_t *sizes, int64_t count) {
    int32_t flag;
    const char *error = engine_take_flag(run->engine, &flag);
    return error || flag < 1 || flag > count ? error : check(run, flag, 0, 0, sizes[flag - 1]);
}

/* A routine runs on the CPU, so it is given copies of the tensors that are on the GPU. */
static const char *run_routine(const Run *run, int64_t number, const int64_t *numbers, int64_t count, const int64_t *sizes) {
    const Tensor *tensors[count];
    void *data[count];
    const char *error = NULL;
    for (int64_t at = 0; at < count; at++) {
        const Tensor *tensor = tensors[at] = &run->plan->tensors[numbers[at]];
        if (!(data[at] = tensor->dl.data ?: calloc(tensor->size + 1, 1))) error = NO_MEMORY;
        if (!error && !tensor->dl.data && tensor->size && at + 1 < count) error = load(run, tensor, 0, data[at], tensor->size);
    }
    error = error ?: ROUTINES[number](&(Routine){run, count - 1, tensors, data, data[count - 1], sizes[0], sizes + 1});
    const Tensor *output = tensors[count - 1];
    if (!error && !output->dl.data && output->size) error = engine_write(run->engine, output, data[count - 1], output->size);
    for (int64_t at = 0; at < count; at++)
        if (!tensors[at]->dl.data) free(data[at]);
    return error;
}

const char *program_run(const Run *run) {
    const Tensor *tensors = run->plan->tensors;
    const char *error = NULL;
    /* Every other trip of a loop reads its weights backwards, so it starts on those still in the cache. */
    bool is_reversed = false;
    for (const int64_t *word = model()->program; !error && *word != STOP;) {
        const int64_t instruction = word[0], tensor_count = word[1], size_count = word[2], *numbers = word + 3;
        int64_t sizes[size_count];
        word = numbers + tensor_count;
        for (int64_t at = 0; at < size_count; at++) sizes[at] = evaluate(&word, run->symbols);
        switch (instruction) {
        case CALLS: error = engine_run(run->engine, run->plan, sizes[0], is_reversed); break;
        case JUMP:
            if (sizes[1]) break;
            is_reversed = model()->program + sizes[0] < word && !is_reversed;
            word = model()->program + sizes[0];
            break;
        case CHECK: error = check(run, sizes[0], sizes[1], sizes[2], sizes[3]); break;
        case SET: error = program_assign(run, sizes[0], sizes[1]); break;
        case READ: error = read_size(run, &tensors[numbers[0]], sizes[0], sizes[1]); break;
        case COPY: error = copy(run, &tensors[numbers[0]], &tensors[numbers[1]], sizes); break;
        case PASS_SIZES: error = engine_write(run->engine, &tensors[numbers[0]], sizes, sizeof sizes); break;
        case SHAPE: memcpy(run->output_shapes + sizes[0] * MAX_RANK, sizes + 1, sizeof sizes - sizeof *sizes); break;
        case WITHIN: error = check_within(run, &tensors[numbers[0]], sizes); break;
        case FINITE: error = check_finite(run, tensors[numbers[0]].dl.data, sizes); break;
        case FLAGGED: error = check_flag(run, sizes, size_count); break;
        default: error = run_routine(run, instruction - FIRST_ROUTINE, numbers, tensor_count, sizes);
        }
    }
    if (error) engine_take_flag(run->engine, &(int32_t){0}); /* so that it is not the next run's error */
    return error;
}
