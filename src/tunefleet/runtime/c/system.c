#include "system.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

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

int current_core(void) {
    unsigned core = 0;
    syscall(SYS_getcpu, &core, NULL, NULL);
    return (int)core;
}

void step_to_core(int start, int steps) {
    cpu_set_t allowed, one = {0};
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    int core = start;
    while (steps) {
        core = (core + 1) % CPU_SETSIZE;
        steps -= CPU_ISSET(core, &allowed) != 0;
    }
    CPU_SET(core, &one);
    if (!sched_setaffinity(0, sizeof one, &one)) sched_setaffinity(0, sizeof allowed, &allowed);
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
