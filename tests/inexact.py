"""Rewrites a SPIR-V module so that its built-ins are as wrong as Vulkan's precision table allows."""

import struct

import numpy as np

from scripts.build_shaders import instructions

EXTENDED, TYPE_BOOL, TYPE_INT, TYPE_VECTOR, CONSTANT, COMPOSITE, FUNCTION = 12, 20, 21, 23, 43, 44, 54
BITCAST, INT_ADD, INT_SUB, FLOAT_DIV, SELECT, LESS, OR, AND = 124, 128, 130, 136, 169, 176, 197, 199
EXP, LOG, SQRT, INVERSE_SQRT, UNPACK_HALVES = 27, 28, 31, 32, 62  # of GLSL.std.450

# In ULP, on top of the half that the driver's own rounding adds. A square root may be a quotient of an inverse one.
QUOTIENT_ERROR, ERRORS = 2, {EXP: 2, LOG: 2, SQRT: 4, INVERSE_SQRT: 1}
SIGN, INFINITE = 1 << 31, 0x7F800000


def bits(value):
    return int(np.float32(value).view(np.uint32))


class Rewriter:
    def __init__(self, code):
        self.header = list(struct.unpack("<5I", code[:20]))
        listed = list(instructions(code))
        first = [opcode for opcode, _ in listed].index(FUNCTION)
        self.declarations, self.original, self.functions = listed[:first], listed[first:], []

    def new_id(self):
        self.header[3] += 1
        return self.header[3] - 1

    def type(self, opcode, *operands):
        """A type may be declared only once."""
        for kind, words in self.declarations:
            if (kind, words[1:]) == (opcode, operands):
                return words[0]
        self.declarations.append((opcode, (result := self.new_id(), *operands)))
        return result

    def shaped(self, scalar):
        return scalar if self.width == 1 else self.type(TYPE_VECTOR, scalar, self.width)

    def work_on(self, floats):
        """Sets the type of the values that follow: a float, or a vector of them."""
        widths = {words[0]: words[2] for opcode, words in self.declarations if opcode == TYPE_VECTOR}
        self.floats, self.width = floats, widths.get(floats, 1)
        self.words, self.truths = self.shaped(self.type(TYPE_INT, 32, 0)), self.shaped(self.type(TYPE_BOOL))

    def constant(self, value):
        self.declarations.append((CONSTANT, (self.type(TYPE_INT, 32, 0), scalar := self.new_id(), value % 2**32)))
        if self.width == 1:
            return scalar
        self.declarations.append((COMPOSITE, (self.words, vector := self.new_id(), *[scalar] * self.width)))
        return vector

    def emit(self, opcode, result_type, *operands):
        self.functions.append((opcode, (result_type, result := self.new_id(), *operands)))
        return result

    def changed_between(self, low, high, value, *operations):
        """Applies integer operations to the floats whose magnitudes have bits from `low` up to `high`."""
        word = self.emit(BITCAST, self.words, value)
        magnitude = self.emit(AND, self.words, word, self.constant(~SIGN))
        above = self.emit(INT_SUB, self.words, magnitude, self.constant(low))
        inside = self.emit(LESS, self.truths, above, self.constant(high - low))
        changed = word
        for opcode, operand in operations:
            changed = self.emit(opcode, self.words, changed, self.constant(operand))
        return self.emit(BITCAST, self.floats, self.emit(SELECT, self.words, inside, changed, word))

    def nudged(self, value, ulps):
        return self.changed_between(bits(2**-126) + abs(ulps), INFINITE - abs(ulps), value, (INT_ADD, ulps))

    def rename_last(self, result):
        opcode, (result_type, _, *operands) = self.functions.pop()
        self.functions.append((opcode, (result_type, result, *operands)))

    def code(self):
        words = list(self.header)
        for opcode, operands in self.declarations + self.functions:
            words += [len(operands) + 1 << 16 | opcode, *operands]
        return struct.pack(f"<{len(words)}I", *words)


def inexact(code, direction):
    """Results move away from zero if `direction` is 1, and toward it if -1."""
    module = Rewriter(code)
    for opcode, words in module.original:
        if opcode == FLOAT_DIV:
            floats, result, x, y = words
            module.work_on(floats)
            # Past 2^126 the reciprocal is subnormal, and a GPU flushes it. Here the divisor becomes infinite.
            y = module.changed_between(bits(2.0**126) + 1, INFINITE, y, (OR, INFINITE), (AND, SIGN | INFINITE))
            module.nudged(module.emit(opcode, floats, x, y), direction * QUOTIENT_ERROR)
        elif opcode == EXTENDED and words[3] in (*ERRORS, UNPACK_HALVES):
            floats, result, *operands = words
            module.work_on(floats)
            value = module.emit(opcode, floats, *operands)
            if words[3] == UNPACK_HALVES:
                module.changed_between(0, bits(2**-14), value, (AND, SIGN))
            else:
                module.nudged(value, direction * ERRORS[words[3]])
        else:
            module.functions.append((opcode, words))
            continue
        module.rename_last(result)
    return module.code()
