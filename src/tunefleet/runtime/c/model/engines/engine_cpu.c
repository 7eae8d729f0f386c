#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../common/system.h"
#include "../../cpu/cores.h"
#include "../../cpu/thread_pool.h"
#include "../engine.h"

/* These replace the kernels' own weak definitions, so TVM's loader leaves them alone. */
int (*__TVMBackendParallelLaunch)(ParallelBody, void *, int) = pool_launch;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = workspace_take;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = workspace_return;

struct Engine {
    void *arena;
    unsigned threads; /* as they were asked for */
    Pool *pool;
    pid_t pool_process; /* a forked child has none of the threads, and must not touch the pool */
    Cores cores;
    cpu_set_t callers_cores;
    bool has_moved, is_entered;
};

enum { LEAST_SHARED_COPY_BYTES = 1 << 20 };

typedef struct {
    char *to;
    const char *from;
    size_t size;
} Copy;

static int copy_share(int task, ParallelEnv *env, void *closure) {
    const Copy *whole = closure;
    size_t share = whole->size / (size_t)env->task_count, start = share * (size_t)task;
    memcpy(whole->to + start, whole->from + start, task + 1 < env->task_count ? share : whole->size - start);
    return 0;
}

/* The threads share a large copy, and with it the page faults of a new buffer. */
static void copy(const Engine *engine, void *to, const void *from, size_t size) {
    if (engine->is_entered && size >= LEAST_SHARED_COPY_BYTES)
        pool_launch(copy_share, &(Copy){to, from, size}, 0);
    else if (size)
        memcpy(to, from, size);
}

const char *engine_start(Engine **made, Plan *plan, unsigned threads, unsigned gpu_number) {
    (void)gpu_number;
    Engine *engine = *made = calloc(1, sizeof *engine);
    if (!engine) return NO_MEMORY;
    engine->threads = threads;
    engine->arena = pages_allocate(model()->facts->arena_size);
    return engine->arena && read_model_plan(plan, engine->arena) ? NULL : NO_MEMORY;
}

void engine_stop(Engine *engine) {
    if (!engine) return;
    if (engine->pool_process == getpid()) pool_stop(engine->pool);
    pages_free(engine->arena, model()->facts->arena_size);
    free(engine);
}

void *engine_queue(const Engine *engine) { return (void)engine, NULL; }

const char *engine_enter(Engine *engine) {
    pid_t self = getpid();
    if (engine->pool_process != self) engine->cores = find_cores();
    /* The caller's thread is only borrowed, and gets its own cores back. */
    const Cores *cores = &engine->cores;
    engine->has_moved = cores->avoids_slow && !sched_getaffinity(0, sizeof(cpu_set_t), &engine->callers_cores) &&
                        !sched_setaffinity(0, sizeof(cpu_set_t), &cores->fast);
    if (engine->pool_process != self) { /* its threads inherit those cores */
        unsigned usual = cores->threads < (int)model()->facts->threads ? (unsigned)cores->threads : (unsigned)model()->facts->threads;
        unsigned threads = engine->threads ?: usual;
        engine->pool = pool_start(threads < MAX_THREADS ? (int)threads : MAX_THREADS);
        engine->pool_process = engine->pool ? self : 0;
    }
    if ((engine->is_entered = engine->pool && pool_enter(engine->pool))) return NULL;
    engine_leave(engine);
    return NO_MEMORY;
}

void engine_leave(Engine *engine) {
    engine->is_entered = false;
    if (engine->has_moved) sched_setaffinity(0, sizeof(cpu_set_t), &engine->callers_cores);
}

const char *engine_write(Engine *engine, const Tensor *tensor, const void *data, size_t size) {
    copy(engine, tensor->dl.data, data, size);
    return NULL;
}

const char *engine_read(Engine *engine, const Tensor *tensor, void *data, size_t size) {
    copy(engine, data, tensor->dl.data, size);
    return NULL;
}

const char *engine_copy_in(Engine *engine, const Tensor *tensor, const void *buffer, size_t size) {
    (void)engine, (void)tensor, (void)buffer, (void)size;
    return "the model was not made for a GPU";
}

const char *engine_copy_out(Engine *engine, const Tensor *tensor, void *buffer, size_t size) {
    return engine_copy_in(engine, tensor, buffer, size);
}

const char *engine_copy_rows(Engine *engine, const Tensor *tensor, const Engine *other, const Tensor *source, Rows rows) {
    (void)engine, (void)other;
    for (size_t start = 0; rows.count--; start += rows.pitch)
        memcpy((char *)tensor->dl.data + start, (const char *)source->dl.data + start, rows.size);
    return NULL;
}

const char *engine_finish(Engine *engine) { return (void)engine, NULL; }

const char *engine_take_flag(Engine *engine, int32_t *flag) { return *flag = pool_take_overflow(engine->pool), NULL; }

const char *engine_run(Engine *engine, const Plan *plan, int64_t stretch, bool is_reversed) {
    pool_reverse(engine->pool, is_reversed);
    for (int64_t call = model()->stretches[stretch]; call < model()->stretches[stretch + 1]; call++)
        if (call_run(&plan->calls[call])) return kernel_failure ?: NO_MEMORY;
    return NULL;
}
