"""Greedy text from distilgpt2, with its KV cache kept on the device: generate.py distilgpt2.onnx "A prompt"

export_models.py writes the model. This needs `pip install 'tokenizers>=1'`.
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import vkaccel

model, prompt = sys.argv[1:]
tokenizer, program = Tokenizer.from_pretrained("distilbert/distilgpt2").compile(), vkaccel.load(model)
tokens = unseen = tokenizer.encode(prompt).ids
cache = {spec.name: np.zeros((1, 12, 0, 64), np.float32) for spec in program.inputs[1:]}

for _ in range(32):
    inputs = {"input_ids": [unseen], **cache}
    grown = {name: program.device.empty(shape, dtype) for name, shape, dtype in program.output_specs(inputs)[1:]}
    logits = program.submit(inputs, out=grown).result()["logits"]
    cache = dict(zip(cache, grown.values(), strict=True))
    unseen = [int(logits[0, -1].argmax())]
    tokens = tokens + unseen
print(tokenizer.decode(tokens))
