/* Contexts share the GPU's one queue, the kernels and the weights, and take turns. */
#include <stdlib.h>
#include <unistd.h>

#include "../../common/lock.h"
#include "../../gpu/gpu_plan.h"
#include "../engine.h"

static struct {
    Lock lock;
    GpuPlan plan; /* with the weights as its only region */
    unsigned users, gpu_number;
    pid_t process;
} shared;

struct Engine {
    GpuPlace regions[REGION_COUNT];
    GpuPlan plan; /* a copy of the shared one, over `regions` */
    GpuSequence stretches[];
};

static const char FORKED[] = "a GPU's driver does not survive a fork: run the model first in the child";

static bool load_shared(void) {
    GpuPlan *plan = &shared.plan;
    if (!gpu_plan_begin(plan, 1, (uint32_t)model()->facts->kernel_count) ||
        !gpu_plan_add_region(plan, (size_t)model()->facts->weights_size, 0) ||
        !gpu->write(plan->regions[WEIGHTS_REGION], model_weights, (size_t)model()->facts->weights_size))
        return false;
    for (uint64_t index = 0; index < model()->facts->kernel_count; index++)
        if (!gpu_plan_add_kernel(plan, model()->kernels[index])) return false;
    return true;
}

static bool load_own(Engine *engine, const Plan *plan) {
    engine->plan = shared.plan;
    engine->plan.regions = engine->regions;
    engine->regions[WEIGHTS_REGION] = shared.plan.regions[WEIGHTS_REGION];
    if (!gpu_plan_add_region(&engine->plan, (size_t)model()->facts->arena_size, 0)) return false;
    for (uint64_t stretch = 0; stretch < model()->facts->stretch_count; stretch++) {
        for (int64_t call = model()->stretches[stretch]; call < model()->stretches[stretch + 1]; call++)
            if (!gpu_sequence_add(&engine->stretches[stretch], &engine->plan, &plan->calls[call])) return false;
        if (!gpu->prepare(&engine->stretches[stretch])) return false;
    }
    return true;
}

static const char *start(Engine **made, Plan *plan, unsigned gpu_number) {
    if (shared.users && shared.process != getpid()) return FORKED;
    if (shared.users && shared.gpu_number != gpu_number) return "the library is in use on another GPU: load a copy of it";
    size_t size = sizeof(Engine) + (size_t)model()->facts->stretch_count * sizeof(GpuSequence);
    Engine *engine = read_model_plan(plan, NULL) ? calloc(1, size) : NULL;
    if (!engine) return NO_MEMORY;
    if (!shared.users && !gpu_open((Backend)model()->facts->backend, gpu_number)) return free(engine), gpu_error();
    *made = engine;
    shared.gpu_number = gpu_number, shared.process = getpid();
    bool is_first = !shared.users++;
    if (!gpu->enter()) return gpu_error();
    bool is_loaded = (!is_first || load_shared()) && load_own(engine, plan);
    gpu->leave();
    return is_loaded ? NULL : gpu_error();
}

static void stop(Engine *engine) {
    bool is_last = !--shared.users;
    if (gpu->enter()) {
        for (uint64_t at = 0; at < model()->facts->stretch_count; at++) gpu_sequence_free(&engine->stretches[at]);
        if (engine->plan.region_count == REGION_COUNT) gpu->release(engine->regions[ARENA_REGION].buffer);
        if (is_last) gpu_plan_free(&shared.plan);
        gpu->leave();
        if (is_last) gpu->close();
    }
    free(engine);
}

const char *engine_start(Engine **made, Plan *plan, unsigned threads, unsigned gpu_number) {
    (void)threads;
    lock_take(&shared.lock);
    const char *error = start(made, plan, gpu_number);
    if (error && *made) stop(*made), *made = NULL; /* before another context can share what failed */
    lock_release(&shared.lock);
    return error;
}

void engine_stop(Engine *engine) {
    if (!engine || shared.process != getpid()) return;
    lock_take(&shared.lock);
    stop(engine);
    lock_release(&shared.lock);
}

void *engine_queue(const Engine *engine) { return (void)engine, gpu->queue ? gpu->queue() : NULL; }

const char *engine_enter(Engine *engine) {
    (void)engine;
    if (shared.process != getpid()) return FORKED;
    lock_take(&shared.lock);
    if (gpu->enter()) return NULL;
    lock_release(&shared.lock);
    return gpu_error();
}

void engine_leave(Engine *engine) {
    (void)engine;
    gpu->leave();
    lock_release(&shared.lock);
}

const char *engine_write(Engine *engine, const Tensor *tensor, const void *data, size_t size) {
    return gpu->write(gpu_plan_place(&engine->plan, tensor), data, size) ? NULL : gpu_error();
}

const char *engine_read(Engine *engine, const Tensor *tensor, void *data, size_t size) {
    return gpu->read(gpu_plan_place(&engine->plan, tensor), data, size) ? NULL : gpu_error();
}

const char *engine_copy_in(Engine *engine, const Tensor *tensor, const void *buffer, size_t size) {
    return gpu->copy(gpu_plan_place(&engine->plan, tensor), (GpuPlace){(GpuBuffer)buffer, 0}, size) ? NULL : gpu_error();
}

const char *engine_copy_out(Engine *engine, const Tensor *tensor, void *buffer, size_t size) {
    return gpu->copy((GpuPlace){(GpuBuffer)buffer, 0}, gpu_plan_place(&engine->plan, tensor), size) ? NULL : gpu_error();
}

const char *engine_copy_rows(Engine *engine, const Tensor *tensor, const Engine *other, const Tensor *source, Rows rows) {
    enum { SHORT_GAP_BYTES = 1 << 16 }; /* which is copied in less time than a call to the driver takes */
    if (rows.pitch - rows.size < SHORT_GAP_BYTES) rows = (Rows){1, (rows.count - 1) * rows.pitch + rows.size, 0};
    GpuPlace to = gpu_plan_place(&engine->plan, tensor), from = gpu_plan_place(&other->plan, source);
    for (; rows.count--; to.offset += rows.pitch, from.offset += rows.pitch)
        if (!gpu->copy(to, from, rows.size)) return gpu_error();
    return NULL;
}

const char *engine_finish(Engine *engine) { return (void)engine, gpu->finish() ? NULL : gpu_error(); }

const char *engine_take_flag(Engine *engine, int32_t *flag) { return gpu_plan_take_flag(&engine->plan, flag) ? NULL : gpu_error(); }

const char *engine_run(Engine *engine, const Plan *plan, int64_t stretch, bool is_reversed) {
    (void)is_reversed;
    (void)plan;
    return gpu->run(&engine->stretches[stretch]) ? NULL : gpu_error();
}
