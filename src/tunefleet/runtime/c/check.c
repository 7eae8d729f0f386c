#include "check.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static double from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? ldexp(fraction + 1024, exponent - 25)
                                      : ldexp(fraction, -24);
    return half >> 15 ? -magnitude : magnitude;
}

static double element(const void *data, size_t index, uint32_t float_bits) {
    switch (float_bits) {
    case 16: return from_half(((const uint16_t *)data)[index]);
    case 32: return ((const float *)data)[index];
    case 64: return ((const double *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

bool output_matches(const void *actual, const void *expected, size_t size, Tolerance tolerance) {
    size_t count = tolerance.float_bits ? size / (tolerance.float_bits / 8) : size;
    for (size_t index = 0; index < count; index++) {
        double got = element(actual, index, tolerance.float_bits), wanted = element(expected, index, tolerance.float_bits);
        if (got == wanted || (got != got && wanted != wanted)) continue;
        double allowed = tolerance.float_bits ? tolerance.absolute + tolerance.relative * fabs(wanted) : 0;
        if (allowed < INFINITY && fabs(got - wanted) <= allowed) continue;
        dprintf(STDERR_FILENO, "%s %zu of %zu is %.9g, not %.9g (allowed error %.3g)\n",
                tolerance.float_bits ? "element" : "byte", index, count, got, wanted, allowed);
        return false;
    }
    return true;
}
