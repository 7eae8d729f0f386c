/* What runs model.so's plan. engine_cpu.c or engine_gpu.c is linked in, and one caller comes at a time. */
#pragma once
#include <string.h>

#include "plan.h"

/* Written by compiler/link/library.py. The plan's first tensors are the inputs, then the outputs,
 * and then the checks: numbers that are not zero if a run went wrong. */
extern const struct ModelFacts {
    uint64_t backend, threads, input_count, output_count, check_count, kernel_count, arena_size, weights_size, plan_size;
} model_facts;
extern const uint8_t model_plan[];
extern const uint8_t model_weights[]; /* followed by the text "/", which is the last that is loaded */
extern const Kernel model_kernels[];
/* Texts that each end with NUL: the processor's features that the kernels need, and each check's error. */
extern const char model_features[], model_check_errors[];

enum { WEIGHTS_REGION, ARENA_REGION, REGION_COUNT };

/* Each returns an error or NULL. `engine_stop` follows `engine_start`, whatever came of that. */
const char *engine_start(Plan *plan, uint32_t gpu_number);
const char *engine_run(const Plan *plan, const void *const *inputs, void *const *outputs);
void engine_stop(void);
/* In the child of a fork, drops what `engine_start` made in the parent, or says why it cannot. */
const char *engine_forget(void);

static inline const char *check_error(uint64_t check) {
    const char *error = model_check_errors;
    while (check--) error += strlen(error) + 1;
    return error;
}

static inline bool read_model_plan(Plan *plan, void *arena) {
    Region regions[] = {{(void *)model_weights, model_facts.weights_size}, {arena, model_facts.arena_size}};
    Reader encoded = reader_over(model_plan, model_facts.plan_size);
    return plan_read(plan, encoded, regions, REGION_COUNT, model_kernels, (uint32_t)model_facts.kernel_count);
}
