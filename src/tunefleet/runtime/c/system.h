/* Time, memory and cores, as the operating system gives them. */
#pragma once
#include <stddef.h>
#include <stdint.h>

uint64_t now_ns(void);
int allowed_cores(void);

/* Zeroed, page-aligned memory, on huge pages where the system grants them; NULL if there is none. */
void *pages_allocate(size_t size);
void pages_free(void *pages, size_t size);
