"""Sentence embeddings with MiniLM, as it is downloaded. It needs `pip install huggingface_hub 'tokenizers>=1'`."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import vkaccel

MODEL = "Xenova/all-MiniLM-L6-v2"
sentences = ["A cat sleeps on the mat.", "A kitten is napping on a rug.", "The stock market fell sharply."]

encoded = Tokenizer.from_pretrained(MODEL).compile().encode_batch(sentences, padding=Padding())
ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])

program = vkaccel.load(hf_hub_download(MODEL, "onnx/model.onnx"))
states = program.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})["last_hidden_state"]

embeddings = (states * mask[..., None]).sum(1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
for similarity, sentence in zip(embeddings @ embeddings[0], sentences, strict=True):
    print(f"{similarity:.3f} {sentence}")
