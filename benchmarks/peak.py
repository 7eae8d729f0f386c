"""The most multiply-adds that this machine's cores can do together."""

import ctypes
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

_SUMS, _STEPS, _TRIES = 12, 10_000_000, 60
_SOURCE = f"""
#if defined(__AVX512F__)
enum {{ LANES = 16 }};
#elif defined(__AVX__)
enum {{ LANES = 8 }};
#else
enum {{ LANES = 4 }};
#endif
#if !IN_BYTES
typedef float Vector __attribute__((vector_size(4 * LANES)));
#define STEP(sum, factor) sum * factor + factor
#else
typedef int Vector __attribute__((vector_size(4 * LANES)));
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define STEP(sum, factor) ({{ __asm__("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor)); sum; }})
#elif defined(__ARM_FEATURE_DOTPROD)
#define STEP(sum, factor) ({{ __asm__("sdot %0.4s,%1.16b,%1.16b":"+w"(sum):"w"(factor)); sum; }})
#else
#define STEP(sum, factor) ({{ return 0; sum; }})
#endif
#endif
volatile Vector seed;
int spin(void) {{
    Vector sums[{_SUMS}], factor = seed;
    for (int sum = 0; sum < {_SUMS}; sum++) sums[sum] = seed;
    for (int step = 0; step < {_STEPS}; step++)
        for (int sum = 0; sum < {_SUMS}; sum++) sums[sum] = STEP(sums[sum], factor);
    for (int sum = 0; sum < {_SUMS}; sum++) seed = sums[sum];
    return LANES * (IN_BYTES ? 4 : 1);
}}
"""


def peak_gflops(threads, folder, in_bytes=False):
    """The best of many tries, since other tenants of a machine only take from it.

    `in_bytes`, it is 0 on a processor without a dot product of bytes.
    """
    source, library = folder / "peak.c", folder / f"peak{in_bytes:d}.so"
    source.write_text(f"#define IN_BYTES {in_bytes:d}{_SOURCE}")
    flags = ["-O2", "-mcpu=native", "-mprefer-vector-width=512", "-shared", "-nostdlib"]
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", library], check=True
    )
    spin, rates = ctypes.CDLL(str(library)).spin, []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            started = time.perf_counter()
            lanes = sum(pool.map(lambda _: spin(), range(threads)))
            rates.append(2 * lanes * _SUMS * _STEPS / (time.perf_counter() - started) / 1e9)
    return max(rates)
