/* A loop is cut into pieces. Each thread starts on its own run of them, which keeps its cache warm,
 * and then takes what others have left. So a launch never waits for a thread that is asleep or
 * descheduled. */
#include "thread_pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/per_thread.h"
#include "../common/system.h"
#include "cores.h"

enum {
    PIECES_PER_THREAD = 8, /* compiler/schedules/writer.py cuts its loops to match */
    SPINS_PER_YIELD = 256,
    SPIN_BEFORE_SLEEP_NS = 1000000,
    STACK_BYTES = 8 << 20,
};

typedef struct {
    alignas(64) atomic_int pieces_left;
    alignas(64) Pool *pool;
    Workspace workspace;
    pthread_t worker;
    bool has_worker;
} Lane;

/* A cache line takes up to 200 ns to pass between cores, so the fields are grouped by who reads them. */
struct Pool {
    /* What a worker needs to start, which arrives with the news of a launch. */
    atomic_int launches, sleepers;
    atomic_bool stopping;
    bool is_reversed;
    ParallelBody body;
    void *closure;
    ParallelEnv env;
    int threads;
    /* What the caller waits for. */
    alignas(64) atomic_int unfinished;
    atomic_int failure;
    atomic_bool has_overflowed;
    /* What workers seldom read. */
    alignas(64) bool launching, will_reverse;
    int first_core;
    atomic_int workers_placed;
    Lane lanes[]; /* the first is the caller's */
};

/* Returns true when it has yielded the core, which is rare enough to look at the clock. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS_PER_YIELD) return false;
    sched_yield();
    return true;
}

/* The loop is read only after a piece is claimed: it cannot be replaced until that piece is done. */
static void run_pieces(Pool *pool, int own_lane) {
    for (int step = 0; step < pool->threads; step++) {
        int lane = (own_lane + step) % pool->threads, done = 0;
        /* To guess that its own lane is full saves fetching the line once to read and again to write. */
        int left = step ? atomic_load(&pool->lanes[lane].pieces_left) : PIECES_PER_THREAD;
        while (left > 0) {
            /* A claim waits for the stores before it, so a thread claims half of its own at a time. */
            int rest = step ? left - 1 : left / 2;
            if (!atomic_compare_exchange_weak(&pool->lanes[lane].pieces_left, &left, rest)) continue;
            for (; left > rest; left--, done++) {
                int piece = pool->is_reversed ? left - 1 : PIECES_PER_THREAD - left;
                int status = pool->body(lane * PIECES_PER_THREAD + piece, &pool->env, pool->closure);
                if (status) atomic_store(&pool->failure, status);
            }
        }
        if (done) atomic_fetch_sub(&pool->unfinished, done);
    }
}

static void await_launch_after(Pool *pool, int seen) {
    unsigned spins = 0;
    uint64_t idle_since = now_ns();
    while (atomic_load(&pool->launches) == seen) {
        if (!spin(&spins) || now_ns() - idle_since < SPIN_BEFORE_SLEEP_NS) continue;
        atomic_fetch_add(&pool->sleepers, 1);
        syscall(SYS_futex, &pool->launches, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        atomic_fetch_sub(&pool->sleepers, 1);
    }
}

static void announce_launch(Pool *pool) {
    atomic_fetch_add(&pool->launches, 1);
    if (atomic_load(&pool->sleepers)) syscall(SYS_futex, &pool->launches, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *work(void *argument) {
    Lane *lane = argument;
    Pool *pool = lane->pool;
    /* Linux often starts a thread on its creator's core, and takes longer than a trial to move it. */
    step_to_core(pool->first_core, (int)(lane - pool->lanes));
    bool can_work = thread_set(THREAD_LANE, lane);
    atomic_fetch_add(&pool->workers_placed, 1);
    while (can_work) {
        int seen = atomic_load(&pool->launches);
        if (atomic_load(&pool->stopping)) break;
        run_pieces(pool, (int)(lane - pool->lanes));
        await_launch_after(pool, seen);
    }
    return NULL;
}

static size_t pool_bytes(int threads) { return sizeof(Pool) + (size_t)threads * sizeof(Lane); }

Pool *pool_start(int threads) {
    threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    Pool *pool = pages_map(pool_bytes(threads), MAP_PRIVATE);
    if (!pool) return NULL;
    pool->threads = threads;
    pool->env.task_count = threads * PIECES_PER_THREAD;
    pool->first_core = current_core();
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    /* The host program's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int started = 0;
    for (Lane *lane = pool->lanes; lane < pool->lanes + threads; lane++) {
        lane->pool = pool;
        started += lane->has_worker = lane > pool->lanes && !pthread_create(&lane->worker, &attributes, work, lane);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    while (atomic_load(&pool->workers_placed) < started) sched_yield();
    return pool;
}

void pool_stop(Pool *pool) {
    atomic_store(&pool->stopping, true);
    announce_launch(pool);
    for (Lane *lane = pool->lanes; lane < pool->lanes + pool->threads; lane++) {
        if (lane->has_worker) pthread_join(lane->worker, NULL);
        workspace_release(&lane->workspace);
    }
    pages_free(pool, pool_bytes(pool->threads));
}

bool pool_enter(Pool *pool) { return thread_set(THREAD_LANE, pool->lanes); }

void pool_reverse(Pool *pool, bool is_reversed) { pool->will_reverse = is_reversed; }

Workspace *pool_workspace(void) { return &((Lane *)thread_get(THREAD_LANE))->workspace; }

int pool_flag_overflow(void) { return ((Lane *)thread_get(THREAD_LANE))->pool->has_overflowed = true; }

bool pool_take_overflow(Pool *pool) { return atomic_exchange(&pool->has_overflowed, false); }

int pool_launch(ParallelBody body, void *closure, int requested_tasks) {
    (void)requested_tasks;
    Lane *own = thread_get(THREAD_LANE);
    Pool *pool = own ? own->pool : NULL;
    if (!pool || pool->threads == 1 || pool->launching) return body(0, &(ParallelEnv){NULL, 1}, closure);
    pool->launching = true;
    pool->is_reversed = pool->will_reverse;
    pool->body = body;
    pool->closure = closure;
    atomic_store_explicit(&pool->unfinished, pool->env.task_count, memory_order_relaxed);
    for (int lane = 0; lane < pool->threads; lane++)
        atomic_store_explicit(&pool->lanes[lane].pieces_left, PIECES_PER_THREAD, memory_order_release);
    announce_launch(pool);
    run_pieces(pool, 0);
    for (unsigned spins = 0; atomic_load(&pool->unfinished);) spin(&spins);
    pool->launching = false;
    return atomic_load(&pool->failure) ? atomic_exchange(&pool->failure, 0) : 0;
}
