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
typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile Vector seed;
int spin(void) {{
    Vector sums[{_SUMS}], factor = seed;
    for (int sum = 0; sum < {_SUMS}; sum++) sums[sum] = seed;
    for (int step = 0; step < {_STEPS}; step++)
        for (int sum = 0; sum < {_SUMS}; sum++) sums[sum] = sums[sum] * factor + factor;
    for (int sum = 0; sum < {_SUMS}; sum++) seed = sums[sum];
    return LANES;
}}
"""


def peak_gflops(threads, folder):
    """The best of many tries, since other tenants of a machine only take from it."""
    source, library = folder / "peak.c", folder / "peak.so"
    source.write_text(_SOURCE)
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
