#include "system.h"

#include <sched.h>
#include <sys/mman.h>
#include <time.h>

uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

int allowed_cores(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) return 1;
    int count = 0; /* CPU_COUNT would call a function that is private to one C library */
    for (int core = 0; core < CPU_SETSIZE; core++) count += CPU_ISSET(core, &cores) != 0;
    return count;
}

void *pages_allocate(size_t size) {
    void *pages = mmap(NULL, size ? size : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    madvise(pages, size, MADV_HUGEPAGE);
    return pages;
}

void pages_free(void *pages, size_t size) {
    if (pages) munmap(pages, size ? size : 1);
}
