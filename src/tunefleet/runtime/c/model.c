/* The entry points of model.so. */
#include <pthread.h>

#include "engine.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Plan plan;
static bool is_prepared;
static unsigned gpu_number;
static const char *last_error;

static void release(void) {
    engine_stop();
    plan_free(&plan);
    is_prepared = false;
}

static const char *prepare(void) {
    if (is_prepared) return NULL;
    if ((last_error = engine_start(&plan, gpu_number))) release();
    is_prepared = !last_error;
    return last_error;
}

TF_EXPORT int tunefleet_run(const void *const *inputs, void *const *outputs) {
    pthread_mutex_lock(&lock);
    int status = (last_error = prepare() ?: engine_run(&plan, inputs, outputs)) ? -1 : 0;
    pthread_mutex_unlock(&lock);
    return status;
}

TF_EXPORT const char *tunefleet_error(void) { return last_error ?: ""; }

TF_EXPORT void tunefleet_use_gpu(unsigned number) {
    pthread_mutex_lock(&lock);
    if (number != gpu_number) release();
    gpu_number = number;
    pthread_mutex_unlock(&lock);
}

/* A run still going on in another thread at exit keeps its memory. */
__attribute__((destructor)) static void unload(void) {
    if (pthread_mutex_trylock(&lock)) return;
    release();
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
    if (prepare()) return last_error;
    void *data[count];
    for (uint64_t index = 0; index < count; index++)
        if (!(data[index] = data_if_like(&arguments[index], &plan.tensors[index])))
            return "an argument is not a contiguous CPU tensor of the shape and type that model.h lists";
    return engine_run(&plan, (const void *const *)data, data + model_facts.input_count);
}

TF_EXPORT int __tvm_ffi_main(void *self, const FfiAny *arguments, int32_t count, FfiAny *result) {
    (void)self, (void)result;
    pthread_mutex_lock(&lock);
    const char *error = run_tvm_arguments(arguments, (uint64_t)count);
    pthread_mutex_unlock(&lock);
    if (error && TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", error);
    return error ? -1 : 0;
}
