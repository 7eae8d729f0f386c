/* Compares a program's output with the expected one. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t float_bits; /* 16, 32 or 64; zero demands equal bytes */
    double relative, absolute;
} Tolerance;

/* Describes the first difference on stderr. NaN matches NaN. */
bool output_matches(const void *actual, const void *expected, size_t size, Tolerance tolerance);
