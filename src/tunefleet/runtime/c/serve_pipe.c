/* Serves the runner on standard input and output. Each message follows its 64-bit size. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "abi.h"
#include "child.h"
#include "runner.h"

static bool transfer(int file, void *data, size_t size) {
    for (uint8_t *at = data; size;) {
        ssize_t moved = file == STDIN_FILENO ? read(file, at, size) : write(file, at, size);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return false;
        at += moved;
        size -= (size_t)moved;
    }
    return true;
}

static bool serve_one(void) {
    uint64_t size;
    if (!transfer(STDIN_FILENO, &size, sizeof size) || size > MAX_REQUEST_BYTES) return false;
    void *request = malloc(size + 1);
    bool served = request && transfer(STDIN_FILENO, request, size);
    if (served) {
        Writer reply = runner_step(request, size);
        size = reply.size;
        served = transfer(STDOUT_FILENO, &size, sizeof size) && transfer(STDOUT_FILENO, reply.data, reply.size);
        free(reply.data);
    }
    free(request);
    return served;
}

TF_EXPORT void tunefleet_serve(void) {
    while (serve_one()) continue;
    child_discard();
}
