/* What compiler/link/data.py writes into model.so about the model. */
#pragma once
#include "plan.h"

/* A context keeps an array of sizes: the dimensions of the inputs and the states, then constants,
 * and then the result of each step. A slot is a place in that array. */
typedef int64_t Slot;

typedef struct {
    int64_t rank;
    Slot dimensions[MAX_RANK];
} Edge;

/* How one value of a state lies in its buffer. The strides are counted in elements. */
typedef struct {
    Edge edge;
    Slot strides[MAX_RANK];
} StateLayout;

typedef struct {
    StateLayout before, after; /* a run */
    Slot fresh[MAX_RANK];      /* its dimensions when it starts again */
} State;

typedef struct {
    int64_t operation;
    Slot left, right;
} SizeStep;

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, LEAST, GREATEST };

/* The first rules are those of the dimensions' own ranges, in their order. */
typedef struct {
    Slot value, low, high;
    int64_t error; /* the text's number. It is a format, which is given the value and `low`. */
} SizeRule;

/* The range of a size that depends on the data. The error is a format, which is given the value. */
typedef struct {
    int64_t low, high, error;
} SizeLimit;

/* The plan's first tensors are the inputs, the outputs, the states, and the sizes that kernels read. */
extern const struct ModelFacts {
    uint64_t backend, threads, signature, kernel_count, arena_size, weights_size, plan_size;
    uint64_t input_count, output_count, state_count;
    uint64_t dimension_count, constant_count, step_count, rule_count, symbol_count;
    uint64_t data_size_count, stretch_count, has_data_shapes;
} model_facts;
extern const uint8_t model_plan[];
extern const uint8_t model_weights[]; /* followed by the text "/", which is the last that is loaded */
extern const Kernel model_kernels[];
extern const Edge model_edges[]; /* the inputs, and then the outputs */
extern const State model_states[];
extern const int64_t model_constants[];
extern const SizeStep model_steps[];
extern const SizeRule model_rules[];
extern const Slot model_symbols[];
extern const int64_t model_program[];   /* see program.c */
extern const int64_t model_stretches[]; /* the first call of each stretch, and then the calls' count */
extern const SizeLimit model_limits[];
/* Texts that each end with NUL: the processor's features that the kernels need; and the errors, of
 * which the program's come first. */
extern const char model_features[], model_errors[];

const char *model_error_text(uint64_t number);
