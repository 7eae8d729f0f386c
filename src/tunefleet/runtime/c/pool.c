/* A loop is cut into pieces. Each thread starts on its own run of them, which keeps its cache warm,
 * and then takes what others have left. So a launch never waits for a thread that is asleep or
 * descheduled. */
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cores.h"
#include "system.h"

enum {
    PIECES_PER_THREAD = 8, /* compiler/schedules/writer.py cuts its loops to match */
    SPINS_PER_YIELD = 256,
    SPIN_BEFORE_SLEEP_NS = 1000000,
    STACK_BYTES = 8 << 20,
};

static struct {
    alignas(64) atomic_int pieces_left;
} lanes[MAX_THREADS];

static struct {
    ParallelBody body;
    void *closure;
    ParallelEnv env;
    int threads, workers_started, first_core;
    atomic_int workers_placed;
    bool launching;
    pthread_t workers[MAX_THREADS];
    alignas(64) atomic_int unfinished;
    atomic_int failure;
    alignas(64) atomic_int launches;
    atomic_int sleepers;
    atomic_bool stopping;
} pool;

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
static void run_pieces(int own_lane) {
    int done = 0;
    for (int step = 0; step < pool.threads; step++) {
        int lane = (own_lane + step) % pool.threads;
        int left = atomic_load(&lanes[lane].pieces_left);
        while (left > 0) {
            if (!atomic_compare_exchange_weak(&lanes[lane].pieces_left, &left, left - 1)) continue;
            int status = pool.body((lane + 1) * PIECES_PER_THREAD - left, &pool.env, pool.closure);
            if (status) atomic_store(&pool.failure, status);
            done++;
            left--;
        }
    }
    if (done) atomic_fetch_sub(&pool.unfinished, done);
}

static void await_launch_after(int seen) {
    unsigned spins = 0;
    uint64_t idle_since = now_ns();
    while (atomic_load(&pool.launches) == seen) {
        if (!spin(&spins) || now_ns() - idle_since < SPIN_BEFORE_SLEEP_NS) continue;
        atomic_fetch_add(&pool.sleepers, 1);
        syscall(SYS_futex, &pool.launches, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        atomic_fetch_sub(&pool.sleepers, 1);
    }
}

static void announce_launch(void) {
    atomic_fetch_add(&pool.launches, 1);
    if (atomic_load(&pool.sleepers)) syscall(SYS_futex, &pool.launches, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *work(void *lane) {
    /* Linux often starts a thread on its creator's core, and takes longer than a trial to move it. */
    step_to_core(pool.first_core, (int)(intptr_t)lane);
    atomic_fetch_add(&pool.workers_placed, 1);
    for (;;) {
        int seen = atomic_load(&pool.launches);
        if (atomic_load(&pool.stopping)) return NULL;
        run_pieces((int)(intptr_t)lane);
        await_launch_after(seen);
    }
}

void pool_start(int threads) {
    pool.threads = threads > MAX_THREADS ? MAX_THREADS : threads;
    pool.env.task_count = pool.threads * PIECES_PER_THREAD;
    pool.first_core = current_core();
    atomic_store(&pool.workers_placed, 0);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    /* The host program's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (intptr_t lane = 1; lane < pool.threads; lane++)
        if (pthread_create(&pool.workers[pool.workers_started], &attributes, work, (void *)lane) == 0)
            pool.workers_started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    while (atomic_load(&pool.workers_placed) < pool.workers_started) sched_yield();
}

void pool_forget(void) {
    memset(&pool, 0, sizeof pool);
    memset(lanes, 0, sizeof lanes);
}

void pool_stop(void) {
    atomic_store(&pool.stopping, true);
    announce_launch();
    for (int worker = 0; worker < pool.workers_started; worker++) pthread_join(pool.workers[worker], NULL);
    pool.workers_started = pool.threads = 0;
    atomic_store(&pool.stopping, false);
}

int pool_lane(void) {
    pthread_t self = pthread_self();
    for (int worker = 0; worker < pool.workers_started; worker++)
        if (pool.workers[worker] == self) return worker + 1;
    return 0;
}

int pool_launch(ParallelBody body, void *closure, int requested_tasks) {
    (void)requested_tasks;
    if (pool.threads <= 1 || pool.launching) return body(0, &(ParallelEnv){NULL, 1}, closure);
    pool.launching = true;
    pool.body = body;
    pool.closure = closure;
    atomic_store_explicit(&pool.unfinished, pool.env.task_count, memory_order_relaxed);
    for (int lane = 0; lane < pool.threads; lane++)
        atomic_store_explicit(&lanes[lane].pieces_left, PIECES_PER_THREAD, memory_order_release);
    announce_launch();
    run_pieces(0);
    for (unsigned spins = 0; atomic_load(&pool.unfinished);) spin(&spins);
    pool.launching = false;
    return atomic_exchange(&pool.failure, 0);
}
