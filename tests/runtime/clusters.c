/* The speeds are like those that real phones and boards report. */
#include <assert.h>

#include "cores.h"

static int fast(const long *speeds, int lead_percent) {
    long limit = slow_limit(speeds, 8, lead_percent);
    int count = 0;
    for (int core = 0; core < 8; core++) count += speeds[core] > limit;
    return count;
}

int main(void) {
    assert(fast((long[8]){1024, 1024, 1024, 1024}, 160) == 4);
    assert(fast((long[8]){381, 381, 381, 381, 1024, 1024}, 160) == 2);
    assert(fast((long[8]){378, 378, 378, 378, 871, 871, 871, 1024}, 160) == 4);
    assert(fast((long[8]){160, 160, 160, 160, 498, 498, 1024, 1024}, 160) == 4);
    assert(fast((long[8]){800, 800, 800, 800, 800, 800, 1024, 1024}, 160) == 8);
    assert(fast((long[8]){1785600, 1785600, 1804800, 1804800, 2419200, 2419200, 2419200, 2841600}, 120) == 4);
    assert(fast((long[8]){1024, 0, 400, 400}, 160) == 1);
    return 0;
}
