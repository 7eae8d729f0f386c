/* The entry points of model.so. */
#include <pthread.h>
#include <string.h>

#include "cores.h"
#include "plan.h"
#include "pool.h"
#include "system.h"
#include "workspace.h"

/* Written by assemble/library.py. The plan's first tensors are the inputs, then the outputs. */
extern const struct {
    uint64_t threads, input_count, output_count, kernel_count, arena_size, weights_size, plan_size;
} model_facts;
extern const uint8_t model_plan[], model_weights[];
extern const Kernel model_kernels[];

/* Kernels call through these. They are not exported, or TVM's loader would put its own pool there. */
int (*__TVMBackendParallelLaunch)(ParallelBody, void *, int) = pool_launch;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = workspace_take;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = workspace_return;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Plan plan;
static void *arena;
static cpu_set_t cores;
static bool avoids_slow_cores;

static void release_memory(void) {
    plan_free(&plan);
    pages_free(arena, model_facts.arena_size);
    arena = NULL;
}

/* The caller's thread is only borrowed, and gets its own cores back. */
static bool move_to_fast_cores(cpu_set_t *before) {
    return avoids_slow_cores && !sched_getaffinity(0, sizeof *before, before) &&
           !sched_setaffinity(0, sizeof cores, &cores);
}

static bool prepare(void) {
    if (arena) return true;
    arena = pages_allocate(model_facts.arena_size);
    Region regions[] = {{(void *)model_weights, model_facts.weights_size}, {arena, model_facts.arena_size}};
    Reader encoded = reader_over(model_plan, model_facts.plan_size);
    if (!arena || !plan_read(&plan, encoded, regions, 2, model_kernels, (uint32_t)model_facts.kernel_count)) {
        release_memory();
        return false;
    }
    avoids_slow_cores = fast_cores(&cores);
    cpu_set_t before = {0};
    bool moved = move_to_fast_cores(&before); /* the pool's threads inherit that */
    int count = count_cores(&cores);
    pool_start(count < (int)model_facts.threads ? count : (int)model_facts.threads);
    if (moved) sched_setaffinity(0, sizeof before, &before);
    return true;
}

/* Copying in and out frees callers from the alignment that kernels assume. */
static int run_prepared(const void *const *inputs, void *const *outputs) {
    const Tensor *tensor = plan.tensors;
    for (uint64_t index = 0; index < model_facts.input_count; index++, tensor++)
        if (tensor->size) memcpy(tensor->dl.data, inputs[index], tensor->size);
    cpu_set_t before = {0};
    bool moved = move_to_fast_cores(&before);
    int failed = plan_run(&plan);
    if (moved) sched_setaffinity(0, sizeof before, &before);
    if (failed) return -1;
    for (uint64_t index = 0; index < model_facts.output_count; index++, tensor++)
        if (tensor->size) memcpy(outputs[index], tensor->dl.data, tensor->size);
    return 0;
}

TF_EXPORT int tunefleet_run(const void *const *inputs, void *const *outputs) {
    pthread_mutex_lock(&lock);
    int status = prepare() ? run_prepared(inputs, outputs) : -1;
    pthread_mutex_unlock(&lock);
    return status;
}

/* A run still going on in another thread at exit keeps its memory. */
__attribute__((destructor)) static void unload(void) {
    if (pthread_mutex_trylock(&lock)) return;
    pool_stop();
    workspace_release();
    release_memory();
    pthread_mutex_unlock(&lock);
}

static void *data_if_like(const FfiAny *argument, const Tensor *wanted) {
    if (argument->type != FFI_TENSOR && argument->type != FFI_DLTENSOR_PTR) return NULL;
    const DLTensor *given =
        (const DLTensor *)((char *)argument->pointer + (argument->type == FFI_TENSOR ? FFI_OBJECT_HEADER_BYTES : 0));
    const DLTensor *like = &wanted->dl;
    if (given->device_type != DL_CPU || given->ndim != like->ndim) return NULL;
    if (given->code != like->code || given->bits != like->bits || given->lanes != 1) return NULL;
    for (int axis = 0; axis < like->ndim; axis++) {
        if (given->shape[axis] != like->shape[axis]) return NULL;
        if (given->strides && given->shape[axis] > 1 && given->strides[axis] != like->strides[axis]) return NULL;
    }
    return (char *)given->data + given->byte_offset;
}

static const char *run_tvm_arguments(const FfiAny *arguments, uint64_t count) {
    if (count != model_facts.input_count + model_facts.output_count)
        return "main takes the model's inputs and then its outputs; model.h lists them";
    if (!prepare()) return "the model ran out of memory";
    void *data[count];
    for (uint64_t index = 0; index < count; index++)
        if (!(data[index] = data_if_like(&arguments[index], &plan.tensors[index])))
            return "an argument is not a contiguous CPU tensor of the shape and type that model.h lists";
    return run_prepared((const void *const *)data, data + model_facts.input_count) ? "the model ran out of memory" : NULL;
}

TF_EXPORT int __tvm_ffi_main(void *self, const FfiAny *arguments, int32_t count, FfiAny *result) {
    (void)self, (void)result;
    pthread_mutex_lock(&lock);
    const char *error = run_tvm_arguments(arguments, (uint64_t)count);
    pthread_mutex_unlock(&lock);
    if (error && TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", error);
    return error ? -1 : 0;
}
