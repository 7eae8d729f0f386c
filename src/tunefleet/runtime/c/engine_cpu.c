#include <string.h>

#include "cores.h"
#include "engine.h"
#include "pool.h"
#include "system.h"
#include "workspace.h"

/* Kernels call through these. They are not exported, or TVM's loader would put its own pool there. */
int (*__TVMBackendParallelLaunch)(ParallelBody, void *, int) = pool_launch;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = workspace_take;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = workspace_return;

static const char NO_MEMORY[] = "the model ran out of memory";
static void *arena;
static Cores cores;

/* The caller's thread is only borrowed, and gets its own cores back. */
static bool move_to_fast_cores(cpu_set_t *before) {
    return cores.avoids_slow && !sched_getaffinity(0, sizeof *before, before) &&
           !sched_setaffinity(0, sizeof cores.fast, &cores.fast);
}

const char *engine_start(Plan *plan, uint32_t gpu_number) {
    (void)gpu_number;
    if (!(arena = pages_allocate(model_facts.arena_size)) || !read_model_plan(plan, arena)) return NO_MEMORY;
    cores = find_cores();
    cpu_set_t before = {0};
    bool moved = move_to_fast_cores(&before); /* the pool's threads inherit that */
    pool_start(cores.threads < (int)model_facts.threads ? cores.threads : (int)model_facts.threads);
    if (moved) sched_setaffinity(0, sizeof before, &before);
    return NULL;
}

/* Copying in and out frees callers from the alignment that kernels assume. */
const char *engine_run(const Plan *plan, const void *const *inputs, void *const *outputs) {
    const Tensor *tensor = plan->tensors;
    for (uint64_t index = 0; index < model_facts.input_count; index++, tensor++)
        if (tensor->size) memcpy(tensor->dl.data, inputs[index], tensor->size);
    cpu_set_t before = {0};
    bool moved = move_to_fast_cores(&before);
    int failed = plan_run(plan);
    if (moved) sched_setaffinity(0, sizeof before, &before);
    if (failed) return NO_MEMORY;
    for (uint64_t check = 0; check < model_facts.check_count; check++)
        if (*(int32_t *)tensor[model_facts.output_count + check].dl.data) return check_error(check);
    for (uint64_t index = 0; index < model_facts.output_count; index++, tensor++)
        if (tensor->size) memcpy(outputs[index], tensor->dl.data, tensor->size);
    return NULL;
}

const char *engine_forget(void) {
    pool_forget();
    workspace_forget();
    arena = NULL;
    return NULL;
}

void engine_stop(void) {
    pool_stop();
    workspace_release();
    pages_free(arena, model_facts.arena_size);
    arena = NULL;
}
