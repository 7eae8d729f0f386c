/* What one instruction does in the simulator. vta_simulator.c decides when. */
#pragma once
#include "vta.h"

enum { LOAD_UNIT, COMPUTE_UNIT, STORE_UNIT, UNITS };

/* Instructions are numbered from 1, in the order of the stream. */
typedef struct {
    uint8_t *data;
    uint32_t *writers, *readers; /* of each element: the last in this run, or 0 */
} VtaBuffer;

typedef struct {
    VtaShape shape;
    VtaBuffer buffers[VTA_BUFFERS];
    bool *is_stale; /* of each element of OUT: whether it differs from ACC's low bytes */
    uint32_t number; /* of the instruction that is running */
    /* For each unit, the last instruction of each other that a token has told it of. */
    uint32_t awaited[UNITS][UNITS];
    uint64_t cycles; /* that the instruction takes */
} VtaMachine;

/* NULL unless all those bytes lie in one allocation. */
uint8_t *vta_memory_at(uint64_t physical, uint64_t size);
/* Returns NULL, or what the real design would get wrong. */
const char *vta_execute(VtaMachine *machine, VtaInstruction instruction);
