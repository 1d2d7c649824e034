// What every kernel starts with.
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require

// A loop over a specialization constant, flattened so that the arrays it indexes stay in registers.
#define UNROLLED(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

uint ceil_div(uint value, uint divisor) {
    return (value + divisor - 1) / divisor;
}

// No device divides integers quickly, so a divisor comes with its reciprocal: multiplier / 2^(31 + shift).
struct Divisor {
    uint value, multiplier, shift;
};

// For a `number` below 2^31.
uint quotient(uint number, Divisor divisor) {
    uint high, low;
    umulExtended(number << 1, divisor.multiplier, high, low);
    return high >> divisor.shift;
}

// Removes the last digit of a number in mixed bases, and returns it.
uint take_digit(inout uint number, Divisor base) {
    uint rest = quotient(number, base);
    uint digit = number - rest * base.value;
    number = rest;
    return digit;
}

// How a convolution's or a pool's kernel moves along one axis of its input.
// Tap t of output o lies at origin + o * stride + t * dilation, and is padding unless that is in [0, size).
struct Sliding {
    Divisor outputs, taps;
    int origin, stride, dilation, size, pitch;
};

// `sums`, with a dependency on `earlier` that changes nothing, given a geometry.zero that the compiler cannot see.
// Without it LLVM interleaves the rows of fused sums, and spills them all.
#define after(sums, earlier) ((sums) | (earlier) & geometry.zero)
