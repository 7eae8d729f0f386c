"""Tunes distilgpt2 with its key-value cache kept in the library, and continues a prompt.

Export the model with optimum-onnx, which needs an environment of its own:

optimum-cli export onnx --model distilbert/distilgpt2 --task text-generation-with-past exported
pip install huggingface_hub "tokenizers>=1"
python text_generation.py exported/model.onnx out
"""

import sys

import numpy as np
import onnx
from tokenizers import Tokenizer

import tunefleet

onnx_file, folder = sys.argv[1:]
names = {each.name for each in onnx.load(onnx_file).graph.input}
shapes = {"input_ids": "1x1..512", "attention_mask": "1x1..512", "past*": "1x12x0..512x64"}
state = {"present.*": "past_key_values.*"}
tunefleet.tune(onnx_file, folder, shapes=shapes, state=state, budget="1m")
model = tunefleet.load(folder)
tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2").compile()

tokens = list(tokenizer.encode("The best thing about a small computer is").ids)
seen = 0  # how many of them the cache holds
for _ in range(24):
    inputs = {
        "input_ids": np.array([tokens[seen:]]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(seen, len(tokens))[None],  # which only some exports take
    }
    (logits,) = model.run({name: inputs[name] for name in names & inputs.keys()})
    seen = len(tokens)
    tokens.append(int(logits[0, -1].argmax()))
print(tokenizer.decode(tokens))
model.reset()  # before another prompt
