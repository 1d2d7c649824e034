"""Published models whose shapes vary, with seeded inputs. `make bench` and `make models` fetch them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

ZOO = Path(__file__).parent.parent / ".tools" / "zoo"
Inputs = dict[str, np.ndarray]


class Model(NamedTuple):
    path: Path
    random_inputs: Callable[[np.random.Generator], Inputs]  # of random shapes


def _sentences(random: np.random.Generator) -> Inputs:
    batch, length = random.integers(1, 9), random.integers(1, 129)
    mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int64)
    return {"input_ids": random.integers(1000, 30000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}


def tokens(random: np.random.Generator, batch: int, past: int, new: int) -> Inputs:
    """All that SmolLM2 takes but its cache."""
    return {
        "input_ids": random.integers(49152, size=(batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }


def empty_cache(batch: int) -> Inputs:
    names = (f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))
    return {name: np.zeros((batch, 3, 0, 64), np.float32) for name in names}


@cache
def _long_cache() -> Inputs:
    """The model makes it, since with a cache of noise, one ULP there moves ONNX Runtime's logits by 2e-4."""
    inputs = tokens(np.random.default_rng(0), 2, 0, 300) | empty_cache(2)
    _, *present = onnxruntime.InferenceSession(MODELS["SmolLM2-135M"].path).run(None, inputs)
    return dict(zip(empty_cache(2), present, strict=True))


def _decoding_step(random: np.random.Generator) -> Inputs:
    batch, past, new = random.choice([1, 1, 2]), max(random.integers(-20, 300), 0), max(random.integers(-8, 13), 1)
    return tokens(random, batch, past, new) | {name: x[:batch, :, :past] for name, x in _long_cache().items()}


def _line_of_text(random: np.random.Generator) -> Inputs:
    return {"x": random.uniform(-1, 1, (1, 3, 48, random.integers(16, 1025))).astype(np.float32)}


def _page(random: np.random.Generator) -> Inputs:
    return {"x": random.uniform(-1, 1, (1, 3, *32 * random.integers(1, [17, 33]))).astype(np.float32)}


MODELS = {
    "SmolLM2-135M": Model(ZOO / "smollm2" / "model.onnx", _decoding_step),
    "MiniLM-L6": Model(ZOO / "minilm" / "model.onnx", _sentences),
    "RapidOCR recognition": Model(ZOO / "rapidocr" / "PP-OCRv6_rec_small.onnx", _line_of_text),
    "RapidOCR detection": Model(ZOO / "rapidocr" / "PP-OCRv6_det_small.onnx", _page),
}
