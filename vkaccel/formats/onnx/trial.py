"""Finds, at load, what would stop a model at any sizes: it translates the model once, at sizes that it makes up.

Those sizes may not suit the model, so an error counts only if they cannot have caused it.
"""

from collections.abc import Container, Iterable, MutableMapping

from vkaccel.errors import Error, TypeMismatchError, UnsupportedError, UnsupportedSizesError
from vkaccel.formats.onnx.context import NeedsValues, current_import
from vkaccel.formats.onnx.protos import Node
from vkaccel.formats.onnx.translation import Translation
from vkaccel.formats.onnx.values import Value

# Image models want multiples of their strides.
MADE_UP_SIZE = 64


def try_out(
    translation: Translation,
    nodes: Iterable[Node],
    scope: MutableMapping[str, Value | None],
    to_round: Container[str],
    doubtful: set[str],
) -> set[str]:
    """`doubtful` has the tensors whose shapes owe something to the made-up sizes. Returns those left untranslated."""
    draft, skipped = current_import.get(), set[str]()
    for node in nodes:
        if not skipped.isdisjoint(node.reads):
            skipped.update(node.outputs)
            continue
        before, failure = (draft.trace.decisions, draft.guesses), None
        try:
            translation.run([node], scope, to_round)
        except (Error, NeedsValues) as error:
            failure = error
            skipped.update(node.outputs)
        guessed = draft.guesses > before[1]
        if is_doubtful := (draft.trace.decisions, draft.guesses) != before or not doubtful.isdisjoint(node.reads):
            doubtful.update(node.outputs)
        if isinstance(failure, Error) and not isinstance(failure, UnsupportedSizesError):
            # A guessed value may choose a mode, and a size may choose a branch.
            is_of_kind = isinstance(failure, TypeMismatchError | UnsupportedError) and not guessed and not node.bodies
            if is_of_kind or not is_doubtful:
                raise failure
    return skipped
