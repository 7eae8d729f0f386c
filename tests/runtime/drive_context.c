/* Runs a model again and again on one context. For each run it reads every input's rank, shape,
 * size and data, and writes a status, and then the outputs or the error. Each buffer has just the
 * size that it needs, so that a sanitizer sees any step past it. All outputs are float32. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void put(const void *data, int64_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(data, 1, (size_t)size, stdout);
}

static void *take(void) {
    int64_t size;
    if (!fread(&size, sizeof size, 1, stdin)) return NULL;
    void *data = malloc((size_t)size);
    return fread(data, 1, (size_t)size, stdin) == (size_t)size ? data : NULL;
}

static int64_t bytes_of(const int64_t *shape, const char *rank) {
    int64_t size = shape ? sizeof(float) : 0;
    for (int axis = 0; shape && axis < atoi(rank); axis++) size *= shape[axis];
    return size;
}

int main(int count, char **ranks) {
    tunefleet_context *context = tunefleet_create(2);
    if (!context || count != 1 + TUNEFLEET_OUTPUT_COUNT) return 1;
    for (;;) {
        void *inputs[TUNEFLEET_INPUT_COUNT], *outputs[TUNEFLEET_OUTPUT_COUNT];
        for (unsigned at = 0; at < TUNEFLEET_INPUT_COUNT; at++) {
            int64_t *shape = take();
            if (!shape) return tunefleet_destroy(context), 0;
            tunefleet_set_shape(context, at, shape); /* a careless caller must be safe too */
            free(shape);
            inputs[at] = take();
        }
        for (unsigned at = 0; at < TUNEFLEET_OUTPUT_COUNT; at++) {
            outputs[at] = malloc((size_t)bytes_of(tunefleet_output_shape(context, at), ranks[1 + at]));
        }
        int failed = tunefleet_invoke(context, (const void *const *)inputs, outputs);
        put(tunefleet_error(), (int64_t)strlen(tunefleet_error()));
        for (unsigned at = 0; at < TUNEFLEET_OUTPUT_COUNT; at++) {
            const int64_t *shape = tunefleet_output_shape(context, at);
            if (!failed) put(shape, 8 * atoi(ranks[1 + at])), put(outputs[at], bytes_of(shape, ranks[1 + at]));
            free(outputs[at]);
        }
        for (unsigned at = 0; at < TUNEFLEET_INPUT_COUNT; at++) free(inputs[at]);
        fflush(stdout);
    }
}
