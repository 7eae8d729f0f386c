/* Every piece of every launch runs exactly once, in either order, whether the workers spin or sleep. */
#include <assert.h>
#include <unistd.h>

#include "cpu/thread_pool.h"
#include "cpu/workspace.h"

enum { THREADS = 3, MOST_TASKS = 64, LAUNCHES = 3000 };

static int count_once(int task, ParallelEnv *env, void *counts) {
    (void)env;
    ((int *)counts)[task]++;
    return 0;
}

static int nest_and_count(int task, ParallelEnv *env, void *counts) {
    int *inner = workspace_take(DL_CPU, 0, sizeof(int) * (size_t)(task + 1), DL_INT, 32);
    *inner = 0;
    assert(env->task_count <= MOST_TASKS && pool_launch(count_once, inner, 0) == 0);
    ((int *)counts)[task] += *inner;
    return workspace_return(DL_CPU, 0, inner);
}

static int fail_last(int task, ParallelEnv *env, void *tasks) {
    if (task == 0) *(int *)tasks = env->task_count;
    return task == env->task_count - 1 ? -7 : 0;
}

static int note_turn(int task, ParallelEnv *env, void *turns) {
    static _Thread_local int turn;
    (void)env;
    ((int *)turns)[task] = ++turn;
    return 0;
}

/* The caller takes the first two of its eight pieces together, unless a worker gets there first. */
static void check_order(Pool *pool, bool is_reversed) {
    int agreeing = 0;
    pool_reverse(pool, is_reversed);
    for (int launch = 0; launch < LAUNCHES; launch++) {
        int turns[MOST_TASKS];
        assert(pool_launch(note_turn, turns, 0) == 0);
        agreeing += is_reversed ? turns[6] == turns[7] + 1 : turns[1] == turns[0] + 1;
    }
    assert(agreeing > LAUNCHES / 2);
}

int main(void) {
    for (int restart = 0; restart < 2; restart++) {
        int counts[MOST_TASKS] = {0}, tasks = 0;
        Pool *pool = pool_start(THREADS);
        assert(pool && pool_enter(pool));
        assert(pool_launch(fail_last, &tasks, 0) == -7 && tasks >= THREADS);
        for (int launch = 1; launch <= LAUNCHES; launch++) {
            if (launch % 500 == 0) usleep(5000);
            pool_reverse(pool, launch % 3 == 0);
            assert(pool_launch(nest_and_count, counts, 0) == 0);
            for (int task = 0; task < tasks; task++) assert(counts[task] == launch);
        }
        check_order(pool, restart);
        pool_stop(pool);
    }
    return 0;
}
