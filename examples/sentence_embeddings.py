"""Tunes one library for sentences of any length, and finds the two that are most alike.

pip install huggingface_hub "tokenizers>=1"
python sentence_embeddings.py out
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tunefleet

REPOSITORY, folder = "Xenova/all-MiniLM-L6-v2", sys.argv[1]
onnx_file = hf_hub_download(REPOSITORY, "onnx/model.onnx")
tunefleet.tune(onnx_file, folder, shapes={"input_ids": "1x1..512"}, budget="1m")
model = tunefleet.load(folder)
settings = Tokenizer.from_pretrained(REPOSITORY)
settings.padding = None
tokenizer = settings.compile()


def embed(sentence):
    ids = np.array([tokenizer.encode(sentence).ids])
    inputs = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (tokens,) = model.run({"input_ids": ids, **inputs})
    mean = tokens[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


sentences = [
    "A cat sleeps on the sofa.",
    "Interest rates rose again this morning, for the third time in a year.",
    "The kitten is taking a nap on the couch.",
    "Hello!",
]
vectors = np.array([embed(sentence) for sentence in sentences])
likeness = np.triu(vectors @ vectors.T, 1)
first, second = np.unravel_index(likeness.argmax(), likeness.shape)
print(f"Most alike, at {likeness.max():.2f}: {sentences[first]!r} and {sentences[second]!r}")
