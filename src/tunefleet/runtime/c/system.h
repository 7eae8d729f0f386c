/* Time, memory and cores, as the operating system gives them. */
#pragma once
#include <stddef.h>
#include <stdint.h>

uint64_t now_ns(void);
int allowed_cores(void);
int current_core(void);
/* Moves this thread so many allowed cores on from `start`, and leaves it free to move again. */
void step_to_core(int start, int steps);

/* Zeroed, page-aligned memory, on huge pages where the system grants them; NULL if there is none. */
void *pages_allocate(size_t size);
void pages_free(void *pages, size_t size);
