// Integers of 64 bits, as two halves.

Quad wide_add(Quad a, Quad b) {
    uvec4 low = a.low + b.low;
    return Quad(low, a.high + b.high + uvec4(lessThan(low, a.low)));
}

Quad wide_subtract(Quad a, Quad b) {
    return Quad(a.low - b.low, a.high - b.high - uvec4(lessThan(a.low, b.low)));
}

Quad wide_multiply(Quad a, Quad b) {
    Quad product;
    umulExtended(a.low, b.low, product.high, product.low);
    product.high += a.low * b.high + a.high * b.low;
    return product;
}

bvec4 wide_greater(Quad a, Quad b) {
    return mix(greaterThan(ivec4(a.high), ivec4(b.high)), greaterThan(a.low, b.low), equal(a.high, b.high));
}

// Where the top bit of `signs` is set.
Quad negated_where(uvec4 signs, Quad a) {
    return choose(greaterThanEqual(signs, uvec4(SIGN)), wide_subtract(quad(uvec4(0)), a), a);
}

// Shifts are by 0 to 63.
Quad wide_shift_left(Quad a, uvec4 shift) {
    uvec4 near = shift & 31, low = a.low << near;
    return choose(bvec4(shift & 32), Quad(uvec4(0), low), Quad(low, a.high << near | a.low >> 1 >> 31 - near));
}

// It shifts zeros in.
Quad wide_shift_right(Quad a, uvec4 shift) {
    uvec4 near = shift & 31, high = a.high >> near;
    return choose(bvec4(shift & 32), Quad(high, uvec4(0)), Quad(a.low >> near | a.high << 1 << 31 - near, high));
}

// Long division of unsigned numbers. The quotient's bits enter `a` as its own leave.
Quad wide_divide(Quad a, Quad b) {
    Quad rest = quad(uvec4(0));
    UNROLLED(bit, 64) {
        rest = Quad(rest.low << 1 | a.high >> 31, rest.high << 1 | rest.low >> 31);
        bvec4 fits = mix(greaterThan(rest.high, b.high), greaterThanEqual(rest.low, b.low), equal(rest.high, b.high));
        rest = choose(fits, wide_subtract(rest, b), rest);
        a = Quad(a.low << 1 | uvec4(fits), a.high << 1 | a.low >> 31);
    }
    return a;
}

// Of an unsigned number. The bits that are dropped leave a mark in the lowest that is kept, so that it rounds once.
vec4 wide_to_float(Quad a) {
    uvec4 dropped = uvec4(findMSB(a.high) + 1), kept = wide_shift_right(a, dropped).low;
    kept |= uvec4(notEqual(wide_shift_left(Quad(kept, uvec4(0)), dropped).low, a.low));
    precise vec4 rounded = vec4(ivec4(kept >> 16)) * 65536.0 + vec4(ivec4(kept & 0xFFFF));
    return rounded * F(dropped + 127 << 23);
}

// Toward zero. What is 2^64 or more in size gives some number.
Quad truncated(uvec4 bits) {
    uvec4 exponent = bits >> 23 & 0xFF, mantissa = bits & 0x7FFFFF | 0x800000;
    Quad small = Quad(mantissa >> min(150 - exponent, 31), uvec4(0));
    Quad large = wide_shift_left(Quad(mantissa, uvec4(0)), exponent - 150);
    return negated_where(bits, choose(greaterThan(exponent, uvec4(150)), large, small));
}
