/* What runs model.so's plan. engine_cpu.c or engine_gpu.c is linked in, and one caller comes at a time. */
#pragma once
#include "plan.h"

/* Written by compiler/link/library.py. The plan's first tensors are the inputs, then the outputs. */
extern const struct ModelFacts {
    uint64_t backend, threads, input_count, output_count, kernel_count, arena_size, weights_size, plan_size;
} model_facts;
extern const uint8_t model_plan[], model_weights[];
extern const Kernel model_kernels[];

enum { WEIGHTS_REGION, ARENA_REGION, REGION_COUNT };

/* Each returns an error or NULL. `engine_stop` follows `engine_start`, whatever came of that. */
const char *engine_start(Plan *plan, uint32_t gpu_number);
const char *engine_run(const Plan *plan, const void *const *inputs, void *const *outputs);
void engine_stop(void);

static inline bool read_model_plan(Plan *plan, void *arena) {
    Region regions[] = {{(void *)model_weights, model_facts.weights_size}, {arena, model_facts.arena_size}};
    Reader encoded = reader_over(model_plan, model_facts.plan_size);
    return plan_read(plan, encoded, regions, REGION_COUNT, model_kernels, (uint32_t)model_facts.kernel_count);
}
