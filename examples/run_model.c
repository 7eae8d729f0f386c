/* Reads a model's inputs from standard input and writes its outputs to standard output, as raw bytes.
 *
 *     cc run_model.c -Iout -Lout -l:model.so -Wl,-rpath,"$PWD/out" -o run_model
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
    const size_t input_bytes[] = TUNEFLEET_INPUT_BYTES, output_bytes[] = TUNEFLEET_OUTPUT_BYTES;
    const void *inputs[TUNEFLEET_INPUT_COUNT];
    void *outputs[TUNEFLEET_OUTPUT_COUNT];

    for (int i = 0; i < TUNEFLEET_INPUT_COUNT; i++) {
        void *input = malloc(input_bytes[i]);
        if (!input || fread(input, 1, input_bytes[i], stdin) != input_bytes[i]) return 1;
        inputs[i] = input;
    }
    for (int i = 0; i < TUNEFLEET_OUTPUT_COUNT; i++)
        if (!(outputs[i] = malloc(output_bytes[i]))) return 1;

    if (tunefleet_run(inputs, outputs) != 0) {
        fprintf(stderr, "%s\n", tunefleet_error());
        return 1;
    }

    for (int i = 0; i < TUNEFLEET_OUTPUT_COUNT; i++) fwrite(outputs[i], 1, output_bytes[i], stdout);
    return 0;
}
