/* The threads behind every parallel loop. One caller at a time. */
#pragma once
#include "abi.h"

enum { MAX_THREADS = 256 };

/* The caller counts as one of `threads`. If some cannot start, the others do their share. */
void pool_start(int threads);
void pool_stop(void);
/* For the child of a fork, which has none of the threads. */
void pool_forget(void);
/* Which thread this is: zero for the caller. */
int pool_lane(void);
int pool_launch(ParallelBody body, void *closure, int requested_tasks);
