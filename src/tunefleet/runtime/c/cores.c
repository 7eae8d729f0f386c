#include "cores.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A capacity counts the work done in a cycle too, so small cores fall further behind in it. */
static const struct {
    const char *file;
    int lead_percent;
} RATINGS[] = {{"cpu_capacity", 160}, {"cpufreq/cpuinfo_max_freq", 120}};

static long read_speed(int core, const char *name) {
    char path[96], text[32] = {0};
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", core, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    return size > 0 ? strtol(text, NULL, 10) : 0;
}

long slow_limit(const long *speeds, int count, int lead_percent) {
    long slowest = 0, fastest = 0;
    for (int core = 0; core < count; core++) {
        if (speeds[core] > 0 && (!slowest || speeds[core] < slowest)) slowest = speeds[core];
        if (speeds[core] > fastest) fastest = speeds[core];
    }
    return (long long)fastest * 100 > (long long)slowest * lead_percent ? slowest + slowest / 10 : 0;
}

bool fast_cores(cpu_set_t *fast) {
    *fast = (cpu_set_t){0};
    if (sched_getaffinity(0, sizeof *fast, fast)) CPU_SET(0, fast);
#if defined(__x86_64__) /* its small cores are worth having */
    size_t ratings = 0;
#else
    size_t ratings = sizeof RATINGS / sizeof *RATINGS;
#endif
    for (size_t rating = 0; rating < ratings; rating++) {
        /* Of all cores, allowed or not, or a second call would drop the middle cluster too. */
        long speeds[MAX_RATED_CORES];
        for (int core = 0; core < MAX_RATED_CORES; core++) speeds[core] = read_speed(core, RATINGS[rating].file);
        if (!speeds[0]) continue;
        long limit = slow_limit(speeds, MAX_RATED_CORES, RATINGS[rating].lead_percent);
        cpu_set_t kept = *fast;
        for (int core = 0; core < MAX_RATED_CORES; core++)
            if (speeds[core] && speeds[core] <= limit) CPU_CLR(core, &kept);
        if (!count_cores(&kept) || count_cores(&kept) == count_cores(fast)) return false;
        *fast = kept;
        return true;
    }
    return false;
}

int count_cores(const cpu_set_t *cores) {
    int count = 0; /* CPU_COUNT would call a function that is private to one C library */
    for (int core = 0; core < CPU_SETSIZE; core++) count += CPU_ISSET(core, cores) != 0;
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
