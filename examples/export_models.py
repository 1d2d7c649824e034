"""Exports three Hugging Face models with torch.onnx, as users do: export_models.py FOLDER

It needs torch, transformers, onnx and onnxscript, and nothing of vkaccel's.
"""

import sys
from pathlib import Path

import torch
import transformers
from torch.export import Dim


class Classifier(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


class Decoder(torch.nn.Module):
    """Takes and gives the cache as a key and a value for each layer."""

    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224"):
        example, path = (torch.zeros(2, 3, 224, 224),), folder / f"{Path(name).name}.onnx"
        torch.onnx.export(Classifier(name).eval(), example, path, dynamic_shapes=[{0: Dim("batch")}])

    names = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    torch.onnx.export(
        Decoder("distilbert/distilgpt2").eval(),
        (torch.zeros(1, 3, dtype=torch.int64), [torch.zeros(1, 12, 5, 64) for _ in names]),
        folder / "distilgpt2.onnx",
        input_names=["input_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=[{1: "tokens"}, [{2: "past_tokens"}] * len(names)],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
