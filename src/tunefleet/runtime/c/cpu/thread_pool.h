/* The thread pool behind TVM's parallel loops. Each of a model's contexts has its own. */
#pragma once
#include <stdbool.h>

#include "../common/abi.h"
#include "workspace.h"

enum { MAX_THREADS = 256 };

typedef struct Pool Pool;

/* The caller counts as one of `threads`. If some cannot start, the others do their share. */
Pool *pool_start(int threads);
void pool_stop(Pool *pool);
/* Kernels that this thread calls from now on use that pool. One thread may be in it at a time. */
bool pool_enter(Pool *pool);
int pool_launch(ParallelBody body, void *closure, int requested_tasks);
/* Whether each thread takes its pieces from the last to the first, in the launches from now on. */
void pool_reverse(Pool *pool, bool is_reversed);
/* A kernel calls the first if a sum in float16 has overflowed. The second reads and clears that. */
int pool_flag_overflow(void);
bool pool_take_overflow(Pool *pool);
/* This thread's own, within its pool. */
Workspace *pool_workspace(void);
