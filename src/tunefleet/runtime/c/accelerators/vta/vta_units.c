#include "vta_units.h"

#include <string.h>

enum { MINIMUM, MAXIMUM, ADD, SHIFT_RIGHT };
/* The model of time. A product takes a cycle and a step of the ALU two, as the design has it. The
 * rest is fitted to published times from a PYNQ, whose memory gives two fifths of the bus's rate. */
enum { START_CYCLES = 24, ROW_CYCLES = 16, BUS_FIFTHS = 2 };

static const char OUTSIDE[] = "it reaches outside a buffer";
static const char UNORDERED[] = "another unit uses the same element, and no token lies between them";

typedef struct {
    VtaInstruction bits;
    uint32_t at;
} Fields;

/* No field crosses from one word into the other. */
static uint32_t take(Fields *fields, uint32_t width) {
    if (fields->at < 64 && fields->at + width > 64) fields->at = 64;
    uint64_t word = fields->at < 64 ? fields->bits.low : fields->bits.high;
    uint32_t value = (uint32_t)(word >> fields->at % 64 & (((uint64_t)1 << width) - 1));
    fields->at += width;
    return value;
}

static uint32_t depth(const VtaMachine *machine, uint32_t buffer) { return 1u << machine->shape.index_bits[buffer]; }

/* These two say whether the access is ordered after those of the other unit that uses the buffer. */
static bool note_read(VtaMachine *machine, uint32_t buffer, uint32_t index) {
    const uint32_t unit = buffer == VTA_OUT ? STORE_UNIT : COMPUTE_UNIT;
    machine->buffers[buffer].readers[index] = machine->number;
    return machine->buffers[buffer].writers[index] <= machine->awaited[unit][unit - 1];
}

static bool note_write(VtaMachine *machine, uint32_t buffer, uint32_t index) {
    const uint32_t unit = buffer == VTA_OUT ? COMPUTE_UNIT : LOAD_UNIT;
    machine->buffers[buffer].writers[index] = machine->number;
    return machine->buffers[buffer].readers[index] <= machine->awaited[unit][unit + 1];
}

static const char *transfer(VtaMachine *machine, Fields *fields, bool stores) {
    const uint32_t buffer = take(fields, 3), first = take(fields, 16), address = take(fields, 32);
    const uint32_t rows = take(fields, 16), columns = take(fields, 16), stride = take(fields, 16);
    const uint32_t top = take(fields, 4), bottom = take(fields, 4), left = take(fields, 4), right = take(fields, 4);
    if (!rows || !columns) return NULL;
    if (stores ? buffer != VTA_OUT : buffer >= VTA_OUT) return "the design cannot move that type";
    if ((top | bottom | left | right) && buffer != VTA_INP && buffer != VTA_ACC) return "the design pads only INP and ACC";
    if (buffer == VTA_UOP && rows > 1) return "the design loads one row of micro-ops";
    const uint64_t width = vta_element_bytes(&machine->shape, buffer), line = left + columns + right;
    const uint64_t count = line * (top + rows + bottom);
    if (first + count > depth(machine, buffer)) return OUTSIDE;
    uint8_t *memory = vta_memory_at(address * width, ((uint64_t)(rows - 1) * stride + columns) * width);
    if (!memory) return "it reaches outside the allocated memory";

    for (uint32_t index = first; index < first + count; index++) {
        if (stores && machine->is_stale[index]) return "OUT holds only what a product or the ALU wrote";
        if (buffer == VTA_ACC) machine->is_stale[index] = true;
        if (stores ? !note_read(machine, buffer, index) : (buffer == VTA_INP || buffer == VTA_WGT) && !note_write(machine, buffer, index))
            return UNORDERED;
    }
    uint8_t *own = machine->buffers[buffer].data + first * width;
    if (!stores) memset(own, 0, (size_t)(count * width));
    for (uint64_t row = 0; row < rows; row++) {
        uint8_t *near = own + ((top + row) * line + left) * width, *far = memory + row * stride * width;
        memcpy(stores ? far : near, stores ? near : far, (size_t)(columns * width));
    }
    machine->cycles += rows * (ROW_CYCLES + columns * width * 5 / (BUS_FIFTHS * machine->shape.bus_bytes));
    machine->cycles += count - (uint64_t)rows * columns;
    return NULL;
}

static inline __attribute__((always_inline)) void multiply(uint32_t *sums, const int8_t *data, const int8_t *weights, uint32_t block) {
    for (uint32_t output = 0; output < block; output++, weights += block) {
        int32_t sum = 0;
        for (uint32_t input = 0; input < block; input++) sum += data[input] * weights[input];
        sums[output] += (uint32_t)sum;
    }
}

static bool operate(int32_t *value, uint32_t operation, int32_t operand) {
    if (operation == SHIFT_RIGHT) {
        if (operand < -16 || operand > 15) return false;
        *value = operand < 0 ? (int32_t)((uint32_t)*value << -operand) : *value >> operand;
    } else if (operation == ADD) {
        *value = (int32_t)((uint32_t)*value + (uint32_t)operand);
    } else if (operation == MINIMUM ? operand < *value : operand > *value) {
        *value = operand;
    }
    return true;
}

typedef struct {
    bool is_product, resets, uses_immediate;
    uint32_t operation;
    int32_t immediate;
} Work;

static const char *step(VtaMachine *machine, const Work *work, uint32_t to, uint32_t from, uint32_t weights) {
    const uint32_t block = machine->shape.block;
    const VtaBuffer *buffers = machine->buffers;
    if (to >= depth(machine, VTA_ACC)) return OUTSIDE;
    int32_t *all_sums = (void *)buffers[VTA_ACC].data, *sums = all_sums + to * block;
    if (work->resets) {
        memset(sums, 0, block * sizeof *sums);
    } else if (work->is_product) {
        if (from >= depth(machine, VTA_INP) || weights >= depth(machine, VTA_WGT)) return OUTSIDE;
        if (!note_read(machine, VTA_INP, from) || !note_read(machine, VTA_WGT, weights)) return UNORDERED;
        const int8_t *data = (int8_t *)buffers[VTA_INP].data + from * block;
        const int8_t *matrix = (int8_t *)buffers[VTA_WGT].data + weights * block * block;
        if (block == 16) multiply((uint32_t *)sums, data, matrix, 16); /* which the compiler unrolls */
        else multiply((uint32_t *)sums, data, matrix, block);
    } else {
        if (!work->uses_immediate && from >= depth(machine, VTA_ACC)) return OUTSIDE;
        for (uint32_t lane = 0; lane < block; lane++)
            if (!operate(&sums[lane], work->operation, work->uses_immediate ? work->immediate : all_sums[from * block + lane]))
                return "the design shifts by -16 to 15 bits";
    }
    machine->is_stale[to] = work->resets;
    uint8_t *restrict bytes = buffers[VTA_OUT].data + to * block;
    for (uint32_t lane = 0; lane < block; lane++) bytes[lane] = (uint8_t)sums[lane];
    return note_write(machine, VTA_OUT, to) ? NULL : UNORDERED;
}

static const char *compute(VtaMachine *machine, Fields *fields, bool is_product) {
    const uint32_t *bits = machine->shape.index_bits, *uops = (void *)machine->buffers[VTA_UOP].data;
    Work work = {.is_product = is_product, .resets = take(fields, 1)};
    const uint32_t first = take(fields, bits[VTA_UOP]), end = take(fields, bits[VTA_UOP] + 1);
    const uint32_t outer_count = take(fields, 14), inner_count = take(fields, 14);
    const uint32_t widths[] = {bits[VTA_ACC], bits[is_product ? VTA_INP : VTA_ACC], is_product ? bits[VTA_WGT] : 0};
    uint32_t outer_steps[3], inner_steps[3];
    for (int operand = 0; operand < 3; operand++) {
        outer_steps[operand] = take(fields, widths[operand]);
        inner_steps[operand] = take(fields, widths[operand]);
    }
    if (!is_product) {
        work.operation = take(fields, 3);
        work.uses_immediate = take(fields, 1);
        work.immediate = (int16_t)take(fields, 16);
        if (work.operation > SHIFT_RIGHT || work.resets) return "the design's ALU has no such operation";
    }
    if (end > depth(machine, VTA_UOP)) return OUTSIDE;
    uint32_t earlier[2] = {UINT32_MAX, UINT32_MAX};
    for (uint32_t outer = 0; outer < outer_count; outer++)
        for (uint32_t inner = 0; inner < inner_count; inner++)
            for (uint32_t at = first; at < end; at++) {
                Fields uop = {{uops[at], 0}, 0};
                uint32_t places[3];
                for (int operand = 0; operand < 3; operand++) {
                    places[operand] = take(&uop, bits[(uint32_t[]){VTA_ACC, VTA_INP, VTA_WGT}[operand]]);
                    places[operand] += outer * outer_steps[operand] + inner * inner_steps[operand];
                }
                if (places[0] == earlier[0] || places[0] == earlier[1]) return "the pipeline still holds that sum";
                earlier[1] = earlier[0], earlier[0] = places[0];
                const char *refusal = step(machine, &work, places[0], places[1], places[2]);
                if (refusal) return refusal;
                machine->cycles += is_product ? 1 : 2;
            }
    return NULL;
}

const char *vta_execute(VtaMachine *machine, VtaInstruction instruction) {
    Fields fields = {instruction, 7};
    const uint32_t opcode = instruction.low & 7;
    machine->cycles = START_CYCLES;
    if (opcode <= VTA_STORE) return transfer(machine, &fields, opcode == VTA_STORE);
    if (opcode == VTA_GEMM || opcode == VTA_ALU) return compute(machine, &fields, opcode == VTA_GEMM);
    return opcode == VTA_FINISH ? NULL : "it has an unknown opcode";
}
