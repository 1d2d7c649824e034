"""The translation of each ONNX operator."""

from vkaccel.formats.onnx.operators import (
    attention,
    control,
    convolution,
    elementwise,
    indexing,
    layout,
    matmuls,
    normalization,
    pooling,
    quantization,
    reductions,
    resize,
)
from vkaccel.formats.onnx.operators.registry import TRANSLATORS

# With the title of each in the docs.
FAMILIES = {
    "Elementwise": elementwise,
    "Shape and layout": layout,
    "Indexing": indexing,
    "Reductions": reductions,
    "Matmuls": matmuls,
    "Convolutions": convolution,
    "Pooling": pooling,
    "Resizing": resize,
    "Normalizations": normalization,
    "Attention": attention,
    "Quantization": quantization,
    "Control flow": control,
}

__all__ = ["FAMILIES", "TRANSLATORS"]
