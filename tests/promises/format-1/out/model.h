/* Made by tunefleet. Link with model.so (x86_64, up to 1 threads). */
#ifndef TUNEFLEET_MODEL_H
#define TUNEFLEET_MODEL_H

/* inputs[0] is "x": float32, 24x64 */
#define TUNEFLEET_INPUT_COUNT 1
#define TUNEFLEET_INPUT_BYTES {6144}

/* outputs[0] is "matmul2": float32, 24x40 */
#define TUNEFLEET_OUTPUT_COUNT 1
#define TUNEFLEET_OUTPUT_BYTES {3840}

#ifdef __cplusplus
extern "C" {
#endif

/* Takes one dense, row-major buffer for each input and output, in the order above.
 * Returns 0, or -1 if memory ran out or the GPU failed. Calls from several threads take turns. */
int tunefleet_run(const void *const *inputs, void *const *outputs);
/* Why the last run failed. The text lasts until the next. */
const char *tunefleet_error(void);
/* Which of the machine's GPUs later runs use. The default is 0. */
void tunefleet_use_gpu(unsigned number);

#ifdef __cplusplus
}
#endif
#endif
