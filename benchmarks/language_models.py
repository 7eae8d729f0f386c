"""Tunes a language model in 4 bits, and times it in turns with llama.cpp and ONNX Runtime.

    python benchmarks/language_models.py [--budget 3m] [--keep FOLDER]

It needs torch, transformers, onnxruntime-genai, gguf and llama-cpp-python, which pip compiles for
this processor. Each time is held to that of the fastest peer, on the same threads.
"""

import argparse
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from language_peers import LlamaCpp, OnnxRuntime, write_files
from peak import read_bytes_per_second
from transformers import AutoTokenizer

import tunefleet

CONTEXT, PROMPT, STEPS, FAR = 2048, 128, 64, 2000
MOST_TIME, MOST_SIZE, MOST_PERPLEXITY = 0.8, 1.1, 1.01
ROUNDS, FAR_ROUNDS, PAGE = 9, 3, 512
TEXT = Path(__file__).parent.parent / "docs/how-it-works/measuring.md"


class Ours:
    def __init__(self, folder):
        self._model, self._length = tunefleet.load(folder), 0
        self._mask = np.ones((1, CONTEXT), np.int64)

    def reset(self):
        self._model.reset()
        self._length = 0

    def feed(self, tokens):
        self._length += len(tokens)
        inputs = {"input_ids": np.array([tokens]), "attention_mask": self._mask[:, : self._length]}
        return self._model.run(inputs)[0][0, -1]


def seconds_of(generator, tokens):
    started = time.perf_counter()
    generator.feed(tokens)
    return time.perf_counter() - started


def prompt_and_step(generator, tokens, length, steps):
    time.sleep(0.1)  # The threads of the one before spin for a while.
    generator.reset()
    prompt = seconds_of(generator, tokens[:length])
    return prompt, statistics.fmean(seconds_of(generator, [x]) for x in tokens[length:][:steps])


def times_in_turns(generators, tokens, length, steps, rounds):
    """For the prompt and for a step: each generator's median seconds, by its name."""
    turns = [
        [prompt_and_step(each, tokens, length, steps) for each in generators.values()]
        for _ in range(rounds)
    ]
    return [dict(zip(generators, each, strict=True)) for each in np.median(turns, 0).T]


def perplexity(generator, tokens):
    generator.reset()
    losses = []
    for token, following in pairwise(tokens):
        logits = generator.feed([token]).astype(np.float64)
        losses.append(np.logaddexp.reduce(logits) - logits[following])
    return float(np.exp(np.mean(losses)))


def held(label, ratio, most, figures):
    print(f"{label}: {figures}: {ratio:.3f}x (target {most}x)", flush=True)
    return ratio <= most


def compare(label, seconds, remark=""):
    ours, *peers = seconds.values()
    figures = ", ".join(f"{name} {each * 1e3:.2f} ms" for name, each in seconds.items())
    return held(label, ours / min(peers), MOST_TIME, figures + remark)


def benchmark(given, folder):
    model, gguf = write_files(given.model, folder)
    if not (out := folder / "tuned").exists():
        settings = {"context": CONTEXT, "last": "logits", "budget": given.budget, "no_cache": True}
        tunefleet.tune(model, out, threads=given.threads, **settings)
    tokenizer = AutoTokenizer.from_pretrained(model.parent)
    tokens = np.resize(tokenizer.encode(TEXT.read_text()), CONTEXT).tolist()
    generators = {
        "tunefleet": Ours(out),
        "ONNX Runtime": OnnxRuntime(model, CONTEXT, given.threads),
        "llama.cpp": LlamaCpp(gguf, CONTEXT, given.threads, False),
        "llama.cpp with flash attention": LlamaCpp(gguf, CONTEXT, given.threads, True),
    }
    speed, size = read_bytes_per_second(given.threads, folder), (out / "model.so").stat().st_size
    position_bytes = generators["ONNX Runtime"].cache_bytes / CONTEXT

    def share(seconds, positions):
        read = (size + positions * position_bytes) / seconds["tunefleet"]
        return f"; {read / speed:.0%} of the memory's {speed / 1e9:.0f} GB/s"

    prompt, near = times_in_turns(generators, tokens, PROMPT, STEPS, ROUNDS)
    _, far = times_in_turns(generators, tokens, FAR, CONTEXT - FAR, FAR_ROUNDS)
    file_size = sum(each.stat().st_size for each in model.parent.glob("model.onnx*"))
    ours, theirs = (perplexity(each, tokens[:PAGE]) for each in [*generators.values()][:2])
    return [
        compare(f"A prompt of {PROMPT}", prompt),
        compare(f"A step at {PROMPT} to {PROMPT + STEPS}", near, share(near, PROMPT + STEPS / 2)),
        compare(f"A step at {FAR}", far, share(far, (FAR + CONTEXT) / 2)),
        held("Size", size / file_size, MOST_SIZE, f"{size / 1e6:.1f} MB, {file_size / 1e6:.1f} MB"),
        held(
            "Perplexity", ours / theirs, MOST_PERPLEXITY, f"{ours:.2f}, ONNX Runtime {theirs:.2f}"
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="3m")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the files and the tune")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        sys.exit(not all(benchmark(given, folder)))


if __name__ == "__main__":
    main()
