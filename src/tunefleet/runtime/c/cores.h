/* Which cores to run on. */
#pragma once
#include <sched.h>
#include <stdbool.h>

enum { MAX_RATED_CORES = 32 }; /* no machine with more mixes fast and slow ones */

/* The allowed cores, less the slowest cluster of a big.LITTLE processor. True if that is fewer. */
bool fast_cores(cpu_set_t *fast);
/* The speed up to which a core counts as slow, or zero if the fastest has not so great a lead. */
long slow_limit(const long *speeds, int count, int lead_percent);
int count_cores(const cpu_set_t *cores);
int current_core(void);
/* Moves this thread so many allowed cores on from `start`, and leaves it free to move again. */
void step_to_core(int start, int steps);
