#include "runner.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "blobs.h"
#include "child.h"
#include "cores.h"

enum { SURVEY = 1, PUT, DROP, START, WAIT, RESET, LIST_GPUS };
enum { REPLY_DONE, REPLY_ERROR, REPLY_SURVEY, REPLY_RUNNING, REPLY_ENDED };
enum { MAX_SURVEYED_FILES = 1024, MAX_FILE_BYTES = 16384, MAX_WAIT_MS = 60000 };

static void write_file_start(Writer *reply, const char *path) {
    char text[MAX_FILE_BYTES];
    size_t size = 0;
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file >= 0) {
        for (ssize_t got; (got = read(file, text + size, sizeof text - size)) > 0;) size += (size_t)got;
        close(file);
    }
    write_span(reply, text, size);
}

static const char *survey(Reader *request, Writer *reply) {
    uint32_t count = read_u32(request);
    if (count > MAX_SURVEYED_FILES) return "the survey names too many files";
    write_u32(reply, REPLY_SURVEY);
    cpu_set_t cores;
    fast_cores(&cores);
    uint32_t first = 0;
    while (!CPU_ISSET(first, &cores)) first++;
    write_u32(reply, (uint32_t)count_cores(&cores));
    write_u32(reply, first);
    write_u64(reply, getauxval(AT_HWCAP));
    write_u32(reply, count);
    while (count--) write_file_start(reply, read_text(request));
    return NULL;
}

static const char *put(Reader *request) {
    uint64_t id = read_u64(request), size = read_u64(request), offset = read_u64(request);
    Reader part = read_span(request);
    return request->failed ? NULL : blob_put(id, size, offset, part);
}

static const char *start(Reader *request) {
    static Job job;
    const char *error = job_read(&job, read_span(request));
    return error ? error : child_start(&job);
}

static const char *list_gpus(Reader *request) {
    static Job job;
    job.lists_gpus = true;
    job.returned_size = sizeof(GpuList);
    job.backend = read_u32(request);
    job.gpu_number = read_u32(request);
    job.deadline_ns = read_u64(request);
    return job.backend != ON_CPU && job.backend < BACKEND_COUNT ? child_start(&job) : "the back end is unknown";
}

static const char *wait_for_job(Reader *request, Writer *reply) {
    uint32_t patience_ms = read_u32(request);
    if (!child_has_job()) return "no job is running";
    if (patience_ms > MAX_WAIT_MS) return "the wait is too long";
    bool ended = child_wait((uint64_t)patience_ms * 1000000);
    write_u32(reply, ended ? REPLY_ENDED : REPLY_RUNNING);
    if (ended) child_conclude(reply);
    return NULL;
}

static const char *obey(Reader *request, Writer *reply) {
    switch (read_u32(request)) {
    case SURVEY: return survey(request, reply);
    case PUT: return put(request);
    case DROP: blob_drop(read_u64(request)); return NULL;
    case START: return start(request);
    case LIST_GPUS: return list_gpus(request);
    case WAIT: return wait_for_job(request, reply);
    case RESET:
        child_discard();
        blob_drop_all();
        return NULL;
    default: return "the request has an unknown command";
    }
}

Writer runner_step(const void *data, size_t size) {
    Reader request = reader_over(data, size);
    Writer reply = {0};
    const char *error = size > MAX_REQUEST_BYTES ? "the request is too large" : NULL;
    while (request.left && !error) {
        error = reply.size ? "a command follows the one that answers" : obey(&request, &reply);
        if (request.failed) error = "the request is cut off";
        if (reply.failed) error = "the device is out of memory";
    }
    if (error) {
        free(reply.data);
        reply = (Writer){0};
        write_u32(&reply, REPLY_ERROR);
        write_span(&reply, error, strlen(error));
    } else if (!reply.size) {
        write_u32(&reply, REPLY_DONE);
    }
    return reply;
}
