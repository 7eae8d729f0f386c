#include "engine.h"
#include "gpu_plan.h"

static GpuPlan loaded;
static GpuSequence launches;
static bool is_open;

static bool load(const Plan *plan) {
    if (!gpu_plan_begin(&loaded, REGION_COUNT, (uint32_t)model_facts.kernel_count) ||
        !gpu_plan_add_region(&loaded, (size_t)model_facts.weights_size, 0) ||
        !gpu_plan_add_region(&loaded, (size_t)model_facts.arena_size, 0) ||
        !gpu->write(loaded.regions[WEIGHTS_REGION], model_weights, (size_t)model_facts.weights_size))
        return false;
    for (uint64_t index = 0; index < model_facts.kernel_count; index++)
        if (!gpu_plan_add_kernel(&loaded, model_kernels[index])) return false;
    for (uint32_t index = 0; index < plan->call_count; index++)
        if (!gpu_sequence_add(&launches, &loaded, &plan->calls[index])) return false;
    return gpu->prepare(&launches);
}

const char *engine_start(Plan *plan, uint32_t gpu_number) {
    if (!read_model_plan(plan, NULL)) return "the model ran out of memory";
    if (!(is_open = gpu_open((Backend)model_facts.backend, gpu_number)) || !gpu->enter()) return gpu_error();
    bool is_loaded = load(plan);
    gpu->leave();
    return is_loaded ? NULL : gpu_error();
}

/* Only the inputs and the outputs cross between the two memories. */
static const char *run(const Plan *plan, const void *const *inputs, void *const *outputs) {
    const Tensor *tensor = plan->tensors;
    for (uint64_t index = 0; index < model_facts.input_count; index++, tensor++)
        if (!gpu->write(gpu_plan_place(&loaded, tensor), inputs[index], tensor->size)) return gpu_error();
    if (!gpu->run(&launches)) return gpu_error();
    for (uint64_t index = 0; index < model_facts.output_count; index++, tensor++)
        if (!gpu->read(gpu_plan_place(&loaded, tensor), outputs[index], tensor->size)) return gpu_error();
    for (uint64_t check = 0; check < model_facts.check_count; check++, tensor++) {
        int32_t failed;
        if (!gpu->read(gpu_plan_place(&loaded, tensor), &failed, sizeof failed)) return gpu_error();
        if (failed) return check_error(check);
    }
    return NULL;
}

const char *engine_run(const Plan *plan, const void *const *inputs, void *const *outputs) {
    if (!gpu->enter()) return gpu_error();
    const char *error = run(plan, inputs, outputs);
    gpu->leave();
    return error;
}

const char *engine_forget(void) { return "a GPU's driver does not survive a fork: run the model first in the child"; }

void engine_stop(void) {
    if (is_open && gpu->enter()) {
        gpu_sequence_free(&launches);
        gpu_plan_free(&loaded);
        gpu->leave();
        gpu->close();
    }
    is_open = false;
}
