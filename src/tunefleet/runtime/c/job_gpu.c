#include "job_gpu.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "gpu_plan.h"
#include "system.h"

static const uint64_t OPEN_NS = 30000000000u, COMPILE_NS = 60000000000u;
/* Some drivers finish compiling only at the first launch. That takes up to so many times longer. */
enum { LATE_COMPILING = 12 };

static GpuPlan plan;
static bool is_open;

static bool say_why(void) {
    dprintf(STDERR_FILENO, "%s\n", gpu_error());
    return false;
}

static bool mirror(const Job *job) {
    if (!gpu_plan_begin(&plan, job->input_count + job->output_count, job->kernel_count)) return false;
    for (uint32_t index = 0; index < job->input_count; index++) {
        const Region *input = &job->inputs[index];
        if (!gpu_plan_add_region(&plan, input->size, 0) || !gpu->write(plan.regions[index], input->data, input->size))
            return false;
    }
    for (uint32_t index = 0; index < job->output_count; index++)
        if (!gpu_plan_add_region(&plan, (size_t)job->outputs[index].size, MARGIN_BYTES)) return false;
    return true;
}

bool job_gpu_load(const Job *job, Report *report, const Kernel *kernels) {
    job_allow(report, OPEN_NS);
    if (!is_open && !(is_open = gpu_open(job->backend, job->gpu_number) && gpu->enter())) return say_why();
    if (!mirror(job)) return say_why();
    uint64_t started = now_ns();
    for (uint32_t index = 0; index < job->kernel_count; index++) {
        job_allow(report, COMPILE_NS);
        if (!gpu_plan_add_kernel(&plan, kernels[index])) return say_why();
    }
    job_allow(report, job->deadline_ns + LATE_COMPILING * (now_ns() - started));
    return true;
}

static bool move_outputs(const Job *job, void *const *outputs, bool there) {
    for (uint32_t index = 0; index < job->output_count; index++) {
        GpuPlace whole = {plan.regions[job->input_count + index].buffer, 0};
        uint8_t *data = (uint8_t *)outputs[index] - MARGIN_BYTES;
        size_t size = (size_t)job->outputs[index].size + 2 * MARGIN_BYTES;
        if (!(there ? gpu->write(whole, data, size) : gpu->read(whole, data, size))) return say_why();
    }
    return true;
}

bool job_gpu_send_outputs(const Job *job, void *const *outputs) { return move_outputs(job, outputs, true); }

bool job_gpu_fetch_outputs(const Job *job, void *const *outputs) { return move_outputs(job, outputs, false); }

bool job_gpu_run(const Call *calls, uint32_t count, uint64_t repeats, uint64_t *elapsed_ns) {
    double seconds;
    for (uint64_t repeat = 0; repeat < repeats; repeat++)
        for (uint32_t index = 0; index < count; index++)
            if (!gpu_plan_launch(&plan, &calls[index], true)) return say_why();
    if (!gpu->finish(&seconds)) return say_why();
    *elapsed_ns = (uint64_t)(seconds * 1e9) + 1;
    return true;
}

void job_gpu_release(void) { gpu_plan_free(&plan); }

void job_list_gpus(const Job *job, Report *report) {
    static GpuList list;
    bool listed = gpu_start(job->backend, &list.count);
    for (uint32_t number = 0; listed && number < list.count; number++) listed = gpu->describe(number, &list.gpus[number]);
    /* Only opening one shows that it can be used. */
    if (!listed || (job->gpu_number != NO_GPU && !gpu_open(job->backend, job->gpu_number))) {
        list.fault = gpu_fault();
        snprintf(list.error, sizeof list.error, "%s", gpu_error());
    }
    memcpy(report->returned, &list, sizeof list);
    report->sample_count = 1;
}
