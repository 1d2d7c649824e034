// Every scalar operation, written once. Lowering reads the opcodes from this file.
#include "division.glsl"
#include "functions.glsl"
#include "wide.glsl"

// Those that can reduce a sequence. `_NUMBER` forms ignore a NaN, and the others propagate it.
const uint OP_FLOAT_ADD = 1;
const uint OP_FLOAT_MUL = 2;
const uint OP_FLOAT_MAX = 3;
const uint OP_FLOAT_MIN = 4;
const uint OP_FLOAT_MAX_NUMBER = 5;
const uint OP_FLOAT_MIN_NUMBER = 6;
const uint OP_INT_ADD = 7;
const uint OP_INT_MAX = 8;
const uint OP_INT_MIN = 9;
const uint OP_WIDE_ADD = 10;
const uint OP_WIDE_MAX = 11;
const uint OP_WIDE_MIN = 12;
const uint OP_WIDE_MUL = 13;
const uint OP_INT_MUL = 14;

const uint OP_FLOAT_SUB = 15;
const uint OP_FLOAT_DIV = 16;
const uint OP_FLOAT_EQUAL = 17;
const uint OP_FLOAT_GREATER = 18;
const uint OP_FLOAT_GREATER_EQUAL = 19;
const uint OP_INT_SUB = 20;
const uint OP_INT_DIV = 21;
const uint OP_INT_EQUAL = 22;
const uint OP_INT_GREATER = 23;
const uint OP_INT_GREATER_EQUAL = 24;
const uint OP_AND = 25;
const uint OP_OR = 26;
const uint OP_XOR = 27;
const uint OP_SHIFT_LEFT = 28;
const uint OP_SHIFT_RIGHT = 29;
const uint OP_SHIFT_RIGHT_SIGNED = 30;
const uint OP_CLZ = 31;
const uint OP_SELECT = 32;
const uint OP_SCALE = 33;
const uint OP_SCALE_DOUBLE_ROUND = 34;
const uint OP_TO_INT = 35;
const uint OP_TO_FLOAT = 36;
const uint OP_TO_FLOAT_ODD = 37;
const uint OP_CEIL = 38;
const uint OP_FLOOR = 39;
const uint OP_RECIPROCAL = 40;
const uint OP_RSQRT = 41;
const uint OP_EXP = 42;
const uint OP_LOG = 43;
const uint OP_POW = 44;
const uint OP_SIN = 45;
const uint OP_COS = 46;
const uint OP_TANH = 47;
const uint OP_SIGMOID = 48;
const uint OP_ERF = 49;
const uint OP_SCALE_WIDE = 50;
const uint OP_SQRT = 51;
const uint OP_ROUND_EVEN = 52;
const uint OP_ATAN = 53;
const uint OP_FLOAT_REMAINDER = 54;
const uint OP_TRUNCATE = 55;
const uint OP_WIDE_SUB = 56;
const uint OP_WIDE_DIV = 57;
const uint OP_WIDE_DIV_UNSIGNED = 58;
const uint OP_WIDE_EQUAL = 59;
const uint OP_WIDE_GREATER = 60;
const uint OP_WIDE_SHIFT_LEFT = 61;
const uint OP_WIDE_SHIFT_RIGHT = 62;
const uint OP_WIDE_TO_FLOAT = 63;
const uint OP_WIDE_TO_FLOAT_UNSIGNED = 64;
const uint OP_LOG1P = 65;

// `a` where it wins or is the NaN that is wanted, else `b`. A comparison with a NaN is false.
Quad float_extreme(Quad a, Quad b, bvec4 a_wins, bool propagate) {
    return choose(is_nan(propagate ? a.low : b.low), a, choose(a_wins, a, b));
}

Quad combine(uint opcode, Quad a, Quad b) {
    vec4 x = F(a.low), y = F(b.low);
    switch (opcode) {
    case OP_FLOAT_ADD: return quad(x + y);
    case OP_FLOAT_MUL: return quad(x * y);
    case OP_FLOAT_MAX:
    case OP_FLOAT_MAX_NUMBER: return float_extreme(a, b, greaterThanEqual(x, y), opcode == OP_FLOAT_MAX);
    case OP_FLOAT_MIN:
    case OP_FLOAT_MIN_NUMBER: return float_extreme(a, b, lessThan(x, y), opcode == OP_FLOAT_MIN);
    case OP_INT_ADD: return quad(a.low + b.low);
    case OP_INT_MAX: return quad(max(ivec4(a.low), ivec4(b.low)));
    case OP_INT_MIN: return quad(min(ivec4(a.low), ivec4(b.low)));
    case OP_INT_MUL: return quad(a.low * b.low);
    case OP_WIDE_ADD: return wide_add(a, b);
    case OP_WIDE_MUL: return wide_multiply(a, b);
    default: return choose(equal(wide_greater(a, b), bvec4(opcode == OP_WIDE_MAX)), a, b);
    }
}

// Each of the four becomes the combination of them all.
Quad combine_lanes(uint opcode, Quad a) {
    a = combine(opcode, a, Quad(a.low.zwxy, a.high.zwxy));
    return combine(opcode, a, Quad(a.low.yxwz, a.high.yxwz));
}

// sum + a * b. `addition` is the opcode that adds such sums; a wide sum still takes products of 32 bits.
Quad multiply_add(uint addition, uvec4 a, uvec4 b, Quad sum) {
    if (addition == OP_FLOAT_ADD) return Quad(BITS(float_multiply_add(F(a), F(b), F(sum.low))), sum.high);
    return addition == OP_INT_ADD ? Quad(sum.low + a * b, sum.high) : wide_add(sum, quad(a * b));
}

// Fills in the high half that multiply_add leaves alone in a sum of 32 bits.
Quad as_sum(uint addition, Quad sum) {
    return addition == OP_WIDE_ADD ? sum : quad(sum.low);
}

// (value * multiplier + half) >> shift in 64 bits, where half rounds to nearest: TOSA's apply_scale.
Quad scale(Quad value, Quad multiplier, uvec4 shift, uint opcode) {
    Quad product;
    umulExtended(value.low, multiplier.low, product.high, product.low);
    // The high half of a 32-bit number is a mask.
    product.high += (opcode == OP_SCALE_WIDE ? value.high * multiplier.low : -(value.high & multiplier.low)) - (multiplier.high & value.low);
    bvec4 far = greaterThan(shift, uvec4(31));
    if (opcode == OP_SCALE_DOUBLE_ROUND) product = wide_add(product, quad(mix(uvec4(0), value.high << 31 | 1 << 30, far)));
    uvec4 half_bit = mix(uvec4(1) << (shift - 1 & 31), uvec4(0), equal(shift, uvec4(0)));
    product = wide_add(product, choose(greaterThan(shift, uvec4(32)), Quad(uvec4(0), half_bit), Quad(half_bit, uvec4(0))));
    shift &= 31;
    return quad(mix(product.low >> shift | product.high << 1 << 31 - shift, uvec4(ivec4(product.high) >> shift), far));
}

// Rounds to nearest even, and saturates. NaN gives 0.
ivec4 to_int(vec4 x) {
    ivec4 rounded = ivec4(roundEven(clamp(x, -2147483648.0, 2147483520.0)));
    return mix(mix(rounded, ivec4(0x7FFFFFFF), greaterThan(x, vec4(2147483520.0))), ivec4(0), is_nan(BITS(x)));
}

// An FP32 that rounds to a narrower float just as the integer itself would. Rounding it twice could be off by one.
vec4 to_float_odd(ivec4 n) {
    ivec4 sticky = n & ~0xFF | min(n & 0xFF, 1) << 8;
    return vec4(mix(n, sticky, greaterThan(uvec4(abs(n)), uvec4(1 << 24))));
}

// SPIR-V leaves the behaviour undefined for a divisor of 0, and for the least integer over -1, which wraps here.
ivec4 int_divide(ivec4 i, ivec4 j) {
    bvec4 trivial = lessThan(uvec4(j + 1), uvec4(2));
    return mix(i / mix(j, ivec4(1), trivial), -i, equal(j, ivec4(-1)));
}

// A bit for each opcode that the program has. It lets the compiler drop the others before it unrolls the steps.
layout(constant_id = 44) const uint OPCODES_0 = ~0u;
layout(constant_id = 45) const uint OPCODES_1 = ~0u;
layout(constant_id = 47) const uint OPCODES_2 = ~0u;
#define BIT_OF(opcode) ((opcode < 32 ? OPCODES_0 : opcode < 64 ? OPCODES_1 : OPCODES_2) >> opcode % 32 & 1)
#define USES(opcode) (BIT_OF(opcode) != 0)
#define CASE(opcode, result) case opcode: if (USES(opcode)) return result; break;

Quad apply(uint opcode, Quad a, Quad b, Quad c) {
    vec4 x = F(a.low), y = F(b.low);
    ivec4 i = ivec4(a.low), j = ivec4(b.low);
    // Without `precise`, a driver may rewrite across steps: (x + c) - c to x, or x * y + x * z to x * (y + z).
    precise vec4 sum = x + y, difference = x - y, product = x * y;
    switch (opcode) {
    CASE(OP_FLOAT_ADD, quad(sum))
    CASE(OP_FLOAT_SUB, quad(difference))
    CASE(OP_FLOAT_MUL, quad(product))
    CASE(OP_FLOAT_DIV, quad(divide(x, y)))
    CASE(OP_FLOAT_EQUAL, quad(equal(x, y)))
    CASE(OP_FLOAT_GREATER, quad(greaterThan(x, y)))
    CASE(OP_FLOAT_GREATER_EQUAL, quad(greaterThanEqual(x, y)))
    CASE(OP_INT_SUB, quad(i - j))
    CASE(OP_INT_DIV, quad(int_divide(i, j)))
    CASE(OP_INT_EQUAL, quad(equal(i, j)))
    CASE(OP_INT_GREATER, quad(greaterThan(i, j)))
    CASE(OP_INT_GREATER_EQUAL, quad(greaterThanEqual(i, j)))
    CASE(OP_AND, Quad(a.low & b.low, a.high & b.high))
    CASE(OP_OR, Quad(a.low | b.low, a.high | b.high))
    CASE(OP_XOR, Quad(a.low ^ b.low, a.high ^ b.high))
    CASE(OP_SHIFT_LEFT, quad(i << (j & 31)))
    CASE(OP_SHIFT_RIGHT, quad(a.low >> (j & 31)))
    CASE(OP_SHIFT_RIGHT_SIGNED, quad(i >> (j & 31)))
    CASE(OP_CLZ, quad(31 - findMSB(a.low)))
    CASE(OP_SELECT, choose(bvec4(i), b, c))
    case OP_SCALE:
    case OP_SCALE_WIDE:
    case OP_SCALE_DOUBLE_ROUND:
        if ((BIT_OF(OP_SCALE) | BIT_OF(OP_SCALE_WIDE) | BIT_OF(OP_SCALE_DOUBLE_ROUND)) != 0) return scale(a, b, c.low, opcode);
        break;
    CASE(OP_TO_INT, quad(to_int(x)))
    CASE(OP_TO_FLOAT, quad(vec4(i)))
    CASE(OP_TO_FLOAT_ODD, quad(to_float_odd(i)))
    CASE(OP_CEIL, quad(with_sign(ceil(x), x)))
    CASE(OP_FLOOR, quad(with_sign(floor(x), x)))
    CASE(OP_RECIPROCAL, quad(divide(vec4(1), x)))
    CASE(OP_RSQRT, quad(inversesqrt(x)))
    CASE(OP_EXP, quad(exponential(x)))
    CASE(OP_LOG, quad(logarithm(x)))
    CASE(OP_LOG1P, quad(logarithm_past_one(x)))
    CASE(OP_POW, quad(power(x, y)))
    CASE(OP_SIN, quad(BITS(turned_sine(x, 0)) ^ a.low & SIGN))
    CASE(OP_COS, quad(turned_sine(x, 1)))
    CASE(OP_TANH, quad(hyperbolic_tangent(x)))
    CASE(OP_SIGMOID, quad(sigmoid(x)))
    CASE(OP_ERF, quad(error_function(x)))
    CASE(OP_SQRT, quad(square_root(x)))
    CASE(OP_ROUND_EVEN, quad(with_sign(roundEven(x), x)))
    CASE(OP_ATAN, quad(arc_tangent(x)))
    CASE(OP_FLOAT_REMAINDER, quad(float_remainder(x, y)))
    CASE(OP_TRUNCATE, truncated(a.low))
    CASE(OP_WIDE_SUB, wide_subtract(a, b))
    CASE(OP_WIDE_DIV, negated_where(a.high ^ b.high, wide_divide(negated_where(a.high, a), negated_where(b.high, b))))
    CASE(OP_WIDE_DIV_UNSIGNED, wide_divide(a, b))
    CASE(OP_WIDE_EQUAL, quad(equal(a.low ^ b.low | a.high ^ b.high, uvec4(0))))
    CASE(OP_WIDE_GREATER, quad(wide_greater(a, b)))
    CASE(OP_WIDE_SHIFT_LEFT, wide_shift_left(a, b.low))
    CASE(OP_WIDE_SHIFT_RIGHT, wide_shift_right(a, b.low))
    CASE(OP_WIDE_TO_FLOAT, quad(BITS(wide_to_float(negated_where(a.high, a))) | a.high & SIGN))
    CASE(OP_WIDE_TO_FLOAT_UNSIGNED, quad(wide_to_float(a)))
    }
    return combine(opcode, a, b);
}
