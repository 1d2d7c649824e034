// Float functions that are within a few units in the last place over all of FP32. GLSL's own are not.
//
// The polynomials are minimax fits on the ranges named. None relies on a fused multiply-add, or on an exact quotient.

vec4 with_sign(vec4 magnitude, vec4 source) {
    return F(BITS(magnitude) & ~SIGN | BITS(source) & SIGN);
}

vec4 keeping_nan(vec4 result, vec4 x) {
    return mix(result, x, is_nan(BITS(x)));
}

vec4 power_of_two(ivec4 exponent) {
    return intBitsToFloat(exponent + 127 << 23);
}

// ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
const float LN2_HEAD = 0.693359375, LN2_TAIL = -2.12194440e-4;

vec4 exponential(vec4 x) {
    vec4 bounded = clamp(x, -105.0, 89.0);
    vec4 n = roundEven(bounded * 1.44269504);
    precise vec4 r = bounded - n * LN2_HEAD - n * LN2_TAIL;  // |r| <= ln 2 / 2
    vec4 p = (((0.00139512036 * r + 0.00836889805) * r + 0.0416661967) * r + 0.166665188) * r + 0.5;
    // Two factors, since 2^n itself may be out of range.
    precise vec4 result = (1.0 + (r + r * r * p)) * power_of_two(ivec4(n) >> 1) * power_of_two(ivec4(n) + 1 >> 1);
    return keeping_nan(result, x);
}

vec4 logarithm(vec4 x) {
    uvec4 bits = BITS(x);
    bvec4 subnormal = lessThan(bits, uvec4(1 << 23));
    uvec4 normal = mix(bits, BITS(vec4(ivec4(bits))), subnormal);
    ivec4 exponent = ivec4(normal - 0x3F3504F3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
    vec4 f = F(normal - uvec4(exponent << 23)) - 1.0;
    vec4 n = vec4(exponent - 149 * ivec4(subnormal));
    vec4 s = f / (2.0 + f), z = s * s;
    vec4 excess = z * ((0.298721536 * z + 0.39977527) * z + 0.666667765);  // 2 atanh(s) / s - 2
    precise vec4 result = n * LN2_HEAD + (f + (s * (excess - f) + n * LN2_TAIL));
    uvec4 special = mix(uvec4(NOT_A_NUMBER), bits, equal(bits, uvec4(INFINITE)));
    special = mix(special, uvec4(SIGN | INFINITE), equal(bits << 1, uvec4(0)));
    return mix(result, F(special), greaterThanEqual(bits - 1, uvec4(INFINITE - 1)));
}

// log(1 + x). The quotient makes up for the rounding of the sum.
vec4 logarithm_past_one(vec4 x) {
    precise vec4 sum = 1.0 + x, added = sum - 1.0;
    return mix(logarithm(sum) * mix(x / added, vec4(1), equal(x, added)), x, equal(sum, vec4(1)));
}

// TOSA leaves a negative base undefined, but exporters square with POW, so every special case is as in C.
vec4 power(vec4 x, vec4 y) {
    vec4 magnitude = exponential(y * logarithm(abs(x)));
    magnitude = mix(magnitude, vec4(1), equal(abs(x), vec4(1)));
    vec4 signed_result = mix(magnitude, with_sign(magnitude, x), equal(fract(0.5 * y), vec4(0.5)));
    bvec4 finite_negative = lessThan(BITS(x) - (SIGN + 1), uvec4(INFINITE - 1));
    vec4 result = mix(signed_result, F(uvec4(NOT_A_NUMBER)), bvec4(uvec4(finite_negative) & uvec4(notEqual(y, floor(y)))));
    return mix(result, vec4(1), equal(y, vec4(0)));
}

// 32 bits of 2 / pi, starting 32 * word + shift bits into it. Word 0 lies before the binary point.
uvec4 two_over_pi(uvec4 word, uint ahead, uvec4 shift) {
    const uint DIGITS[] = {0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB};
    uvec4 first = uvec4(0), second = uvec4(0);
    UNROLLED(i, 5) {
        first = mix(first, uvec4(DIGITS[i + ahead]), equal(word, uvec4(i)));
        second = mix(second, uvec4(DIGITS[i + ahead + 1]), equal(word, uvec4(i)));
    }
    return first << shift | second >> 1 >> 31 - shift;
}

// sin(|x| + turns * pi / 2). The angle is reduced in 96-bit fixed point, which is enough for any FP32.
vec4 turned_sine(vec4 x, uint turns) {
    uvec4 bits = BITS(x) & ~SIGN, mantissa = bits & 0x7FFFFF | 0x800000;
    uvec4 skipped = max(bits >> 23, 120) - 120;  // earlier digits only add whole turns
    uvec4 word = skipped >> 5, shift = skipped & 31;
    uvec4 top, middle, from_below, ignored, carry;
    umulExtended(mantissa, two_over_pi(word, 2, shift), from_below, ignored);
    umulExtended(mantissa, two_over_pi(word, 1, shift), top, middle);
    middle = uaddCarry(middle, from_below, carry);
    top += mantissa * two_over_pi(word, 0, shift) + carry;  // 2 bits of quadrant, then the fraction

    // The fraction is signed, and goes to float in pieces that convert exactly.
    ivec4 fraction = ivec4(top << 2);
    precise vec4 tail = vec4(ivec4((top & 63) << 18 | middle >> 14)) + vec4(ivec4(middle & 0x3FFF)) * (1.0 / 16384.0);
    precise vec4 quarters = vec4(fraction >> 8) + tail * (1.0 / 16777216.0);
    bvec4 small = lessThan(bits, uvec4(0x3F490FDB));  // pi / 4
    vec4 r = mix(quarters * (1.57079633 / 16777216.0), F(bits), small), z = r * r;
    uvec4 quadrant = mix(top + (1 << 29) >> 30, uvec4(0), small) + turns;

    vec4 sine = r + r * z * ((-0.000195172209 * z + 0.00833217759) * z - 0.166666549);
    vec4 cosine = 1.0 + z * (((2.43903516e-5 * z - 0.00138867628) * z + 0.0416666233) * z - 0.5);
    uvec4 result = BITS(mix(sine, cosine, bvec4(quadrant & 1))) ^ quadrant >> 1 << 31;
    return F(mix(result, uvec4(NOT_A_NUMBER), greaterThanEqual(bits, uvec4(INFINITE))));
}

// Dividing by 1 + small is taking off a share of at most a half. In this form an inexact quotient matters less, and cannot
// take the result past 1.
vec4 sigmoid(vec4 x) {
    vec4 small = exponential(-abs(x)), numerator = mix(vec4(1), small, lessThan(x, vec4(0)));
    return numerator - numerator * (small / (1.0 + small));
}

vec4 hyperbolic_tangent(vec4 x) {
    vec4 a = abs(x), z = a * a;
    vec4 near = a + a * z * ((((-0.00571478059 * z + 0.0206486539) * z - 0.0537429367) * z + 0.13331485) * z - 0.333332837);
    vec4 far = 1.0 - 2.0 / (exponential(2.0 * min(a, 10.0)) + 1.0);
    return keeping_nan(with_sign(mix(far, near, lessThan(a, vec4(0.625))), x), x);
}

vec4 error_function(vec4 x) {
    vec4 a = abs(x), z = a * a, u = min(a, 4.0) - 1.0;
    vec4 p = (((7.88912283e-5 * z - 0.000802084227) * z + 0.00518953545) * z - 0.0268544446) * z + 0.112836002;
    vec4 near = a * ((p * z - 0.376126271) * z + 1.128379166);
    vec4 q = (((0.000185574072 * u - 0.00182616346) * u + 0.00989089223) * u - 0.0415006884) * u - 0.843118336;
    vec4 far = 1.0 - exponential((q * u - 2.63896682) * u - 1.84960552);  // the exponent is log(erfc(a))
    return keeping_nan(with_sign(mix(far, near, lessThan(a, vec4(1))), x), x);
}

// The argument is brought within tan(pi / 8), and then its angle is halved, which leaves the series five terms.
vec4 arc_tangent(vec4 x) {
    vec4 a = abs(x);
    bvec4 far = greaterThan(a, vec4(2.41421356)), middle = greaterThan(a, vec4(0.41421356));
    vec4 r = mix(mix(a, (a - 1.0) / (a + 1.0), middle), -1.0 / a, far);
    vec4 halved = r * (2.0 / (1.0 + sqrt(1.0 + r * r))), z = 0.25 * halved * halved;
    vec4 angle = halved + halved * z * (((z / 9.0 - 1.0 / 7.0) * z + 0.2) * z - 1.0 / 3.0);
    return with_sign(angle + mix(mix(vec4(0), vec4(0.785398163), middle), vec4(1.57079633), far), x);
}

// C's fmod, which is exact: the mantissas are divided as integers, eight bits of the exponents' gap at a time.
vec4 float_remainder(vec4 x, vec4 y) {
    uvec4 a = BITS(x) & ~SIGN, b = BITS(y) & ~SIGN, a_exponent = max(a >> 23, 1), b_exponent = max(b >> 23, 1);
    uvec4 divisor = max(b - (b_exponent - 1 << 23), 1), rest = a - (a_exponent - 1 << 23), gap = a_exponent - b_exponent;
    UNROLLED(round, 32) {
        rest = (rest << min(gap, 8)) % divisor;
        gap -= min(gap, 8);
    }
    ivec4 exponent = ivec4(b_exponent) - 150;
    precise vec4 magnitude = vec4(ivec4(rest)) * power_of_two(exponent >> 1) * power_of_two(exponent + 1 >> 1);
    vec4 result = mix(with_sign(magnitude, x), x, lessThan(a, b));
    bvec4 undefined = bvec4(uvec4(greaterThanEqual(a, uvec4(INFINITE))) | uvec4(greaterThanEqual(b - 1, uvec4(INFINITE))));
    return mix(result, F(uvec4(NOT_A_NUMBER)), undefined);
}
