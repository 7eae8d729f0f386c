/* The entry points of model.so. */
#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "engine.h"
#include "processor.h"

/* The lock is the id of the process whose thread holds it, so a forked child can tell that the
 * holder is not with it. pthread_atfork would do, but no one symbol has it in every C library. */
static atomic_int holder, waiters;
static pid_t started_in; /* the process that last called `engine_start`, until it is stopped */
static Plan plan;
static bool is_prepared;
static unsigned gpu_number;
static const char *last_error;

static bool try_lock(void) {
    int seen = atomic_load(&holder), self = getpid();
    return seen != self && atomic_compare_exchange_strong(&holder, &seen, self);
}

static void lock(void) {
    while (!try_lock()) {
        atomic_fetch_add(&waiters, 1);
        syscall(SYS_futex, &holder, FUTEX_WAIT_PRIVATE, getpid(), NULL, NULL, 0);
        atomic_fetch_sub(&waiters, 1);
    }
}

static void unlock(void) {
    atomic_store(&holder, 0);
    if (atomic_load(&waiters)) syscall(SYS_futex, &holder, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* What a parent made may have been in mid-change at the fork, so a child never frees it. */
static void release(void) {
    if (started_in != getpid()) return;
    is_prepared = false;
    engine_stop();
    plan_free(&plan);
    started_in = 0;
}

static const char *why_unfit(void) {
    static char text[128];
    /* Reading past the end of a mapped file kills a process, but only makes a system call fail. */
    const uint8_t *end = model_weights + model_facts.weights_size;
    if (syscall(SYS_faccessat, AT_FDCWD, end, F_OK)) return "the model's library is cut off: copy it again";
    const char *feature = missing_feature(model_features);
    if (!feature) return NULL;
    snprintf(text, sizeof text, "the model was tuned for a processor with %s, which this one lacks", feature);
    return text;
}

static const char *prepare(void) {
    pid_t self = getpid();
    if (is_prepared && started_in == self) return NULL;
    if ((last_error = (started_in ? engine_forget() : NULL) ?: why_unfit())) return last_error;
    plan = (Plan){0};
    is_prepared = false;
    started_in = self;
    if ((last_error = engine_start(&plan, gpu_number))) release();
    is_prepared = !last_error;
    return last_error;
}

TF_EXPORT int tunefleet_run(const void *const *inputs, void *const *outputs) {
    lock();
    int status = (last_error = prepare() ?: engine_run(&plan, inputs, outputs)) ? -1 : 0;
    unlock();
    return status;
}

TF_EXPORT const char *tunefleet_error(void) { return last_error ?: ""; }

TF_EXPORT void tunefleet_use_gpu(unsigned number) {
    lock();
    if (number != gpu_number) release();
    gpu_number = number;
    unlock();
}

/* A run still going on in another thread at exit keeps its memory. */
__attribute__((destructor)) static void unload(void) {
    if (!try_lock()) return;
    release();
    unlock();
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
    lock();
    const char *error = run_tvm_arguments(arguments, (uint64_t)count);
    unlock();
    if (error && TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", error);
    return error ? -1 : 0;
}
