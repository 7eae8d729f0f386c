/* What runs a context's plan. One of engines/ is linked in. */
#pragma once
#include "model_data.h"

#define NO_MEMORY "the model ran out of memory"

enum { WEIGHTS_REGION, ARENA_REGION, REGION_COUNT };

typedef struct Engine Engine;

/* The filled part of a state's buffer: the first `size` bytes of rows that lie `pitch` bytes apart. */
typedef struct {
    size_t count, size, pitch;
} Rows;

/* Those that return a text return an error or NULL. The first reads the plan too. After it, whether
 * or not it failed, the engine is to be stopped and the plan freed. */
const char *engine_start(Engine **engine, Plan *plan, unsigned threads, unsigned gpu_number);
void engine_stop(Engine *engine);
/* OpenCL's command queue, or else NULL. */
void *engine_queue(const Engine *engine);

/* The rest is called between these two, by one thread at a time. */
const char *engine_enter(Engine *engine);
void engine_leave(Engine *engine);
/* These move the first `size` bytes of a tensor. */
const char *engine_write(Engine *engine, const Tensor *tensor, const void *data, size_t size);
const char *engine_read(Engine *engine, const Tensor *tensor, void *data, size_t size);
/* The same for a buffer of the caller's on the GPU. These have ended only after `engine_finish`. */
const char *engine_copy_in(Engine *engine, const Tensor *tensor, const void *buffer, size_t size);
const char *engine_copy_out(Engine *engine, const Tensor *tensor, void *buffer, size_t size);
/* Copies from the same tensor of another context. It has ended only after `engine_finish`. */
const char *engine_copy_rows(Engine *engine, const Tensor *tensor, const Engine *other, const Tensor *source, Rows rows);
const char *engine_finish(Engine *engine);
/* Reads and clears the number that a kernel leaves if a layer overflows. It is 0 if none did. */
const char *engine_take_flag(Engine *engine, int32_t *flag);
/* Runs one of `model()->stretches`. A CPU's threads may take each kernel's work in reverse order. */
const char *engine_run(Engine *engine, const Plan *plan, int64_t stretch, bool is_reversed);

static inline bool read_model_plan(Plan *plan, void *arena) {
    Region regions[] = {{(void *)model_weights, model()->facts->weights_size}, {arena, model()->facts->arena_size}};
    return plan_read(plan, reader_over(model()->plan, model()->facts->plan_size), regions, REGION_COUNT, model()->kernels,
                     (uint32_t)model()->facts->kernel_count);
}
