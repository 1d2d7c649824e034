// Division and square root, rounded to nearest. Vulkan lets a quotient be 2.5 ULP off and a root more, so that 41 / 41 may
// be below 1. The device's result is only an estimate here, which its remainder then corrects. The remainder is small, so
// 32-bit integers that wrap give it exactly, with no need for a fused multiply-add.

layout(constant_id = 48) const bool EXACT_DIVISION = false;  // the device's own quotients and roots need no correction

const uint FRACTION = 0x7FFFFF, ONE = 127 << 23;
const uint WHOLE = 150 << 23;  // the exponent at which a significand is an integer
const float TWO_TO_23 = 8388608.0;

// Takes the bits of a float, and is false if its sign is set.
bvec4 is_normal(uvec4 bits) {
    return lessThan(bits - (1 << 23), uvec4(INFINITE - (1 << 23)));
}

// The float in [1, 2] that is `significand` / 2^23.
vec4 from_significand(ivec4 significand) {
    return F(uvec4(significand) + (ONE - (1 << 23)));
}

// A quotient that would be subnormal is flushed.
vec4 divide(vec4 x, vec4 y) {
    precise vec4 native = x / y;
    if (EXACT_DIVISION) return native;

    // The gap's exponent field is the quotient's exponent. Its fraction gives a dividend of once to twice the divisor.
    uvec4 a = BITS(x) & ~SIGN, b = BITS(y) & ~SIGN, gap = a - b;
    vec4 divisor = F(b & FRACTION | WHOLE), dividend = F(BITS(divisor) + (gap & FRACTION)), reciprocal = 1.0 / divisor;
    ivec4 significand = ivec4(dividend * (reciprocal * TWO_TO_23));
    ivec4 remainder = (ivec4(dividend) << 23) - significand * ivec4(divisor);
    ivec4 correction = ivec4(floor(vec4(remainder) * reciprocal));
    remainder -= correction * ivec4(divisor);
    significand += correction + ivec4(greaterThan(remainder, ivec4(divisor) >> 1));  // no quotient is a tie

    // Out of range, the scale is zero or infinite.
    uvec4 scale = uvec4(clamp(ivec4(gap), -127 << 23, 128 << 23)) + ONE & INFINITE;
    precise vec4 rounded = from_significand(significand) * F(scale | (BITS(x) ^ BITS(y)) & SIGN);
    // Division by more than 2^126 is unspecified. Where an operand is not normal, a smaller divisor gives the same result.
    precise vec4 special = x / mix(y, 0.25 * y, greaterThan(b, uvec4(ONE + (126 << 23))));
    return mix(special, rounded, bvec4(uvec4(is_normal(a)) & uvec4(is_normal(b))));
}

vec4 square_root(vec4 x) {
    if (EXACT_DIVISION) return sqrt(x);

    // An even power of two comes out, and leaves a radicand in [2^23, 2^25).
    uvec4 unbiased = BITS(x) - ONE;
    vec4 radicand = F((unbiased & 0xFFFFFF) + WHOLE), reciprocal = inversesqrt(radicand * TWO_TO_23);
    ivec4 square = ivec4(radicand) << 23, significand = ivec4(radicand * TWO_TO_23 * reciprocal);
    significand += ivec4(floor(vec4(square - significand * significand) * 0.5 * reciprocal));
    significand += ivec4(greaterThan(square - significand * significand, significand));  // past (significand + 1/2)^2

    vec4 rounded = F(BITS(from_significand(significand)) + uvec4(ivec4(unbiased) >> 24 << 23));
    return mix(sqrt(x), rounded, is_normal(BITS(x)));
}
