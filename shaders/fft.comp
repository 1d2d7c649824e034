// One pass of a Stockham FFT. An item is one butterfly: RADIX legs, each turned by its twiddle, and their DFT.
//
// The rows are the butterflies, and each tensor has a stride between legs. The twiddles and the target hold complex
// numbers as 64-bit elements, with the real part in the low half.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint items, trips;
    int leg_strides[4];  // of the three sources, and of the target
    float direction;     // the sign of the exponent
};

#include "include/tensors.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const uint RADIX_BITS = 3;  // at most 3
layout(constant_id = 51) const bool FIRST = false;   // every twiddle is 1
// With 2 the parts are separate sources. With 1 there is no imaginary part. With 0 the first source is complex.
layout(constant_id = 52) const uint PARTS = 0;

const uint RADIX = 1 << RADIX_BITS;
const uint REAL = 0, IMAGINARY = 1, TWIDDLES = 2;

vec2 load_leg(uint source, uint row, uint leg) {
    Quad element = load_run(source, row_start(source, row) + int(leg) * geometry.leg_strides[source], 1).quads[0];
    return F(uvec2(element.low.x, element.high.x));
}

vec2 product(vec2 a, vec2 b) {
    return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

vec2 turned(vec2 value, uint eighths) {
    if (eighths >= 2) value = vec2(-value.y, value.x) * geometry.direction;
    return eighths % 2 == 1 ? product(value, vec2(1, geometry.direction) * 0.707106781) : value;
}

void work(uint row) {
    vec2 legs[RADIX];
    UNROLLED(leg, RADIX) {
        vec2 value = load_leg(REAL, row, leg);
        if (PARTS > 0) value.y = PARTS == 2 ? load_leg(IMAGINARY, row, leg).x : 0.0;
        legs[leg] = FIRST || leg == 0 ? value : product(value, load_leg(TWIDDLES, row, leg));
    }
    // Decimation in frequency, which leaves the results in bit-reversed order.
    UNROLLED(stage, RADIX_BITS) UNROLLED(leg, RADIX) {
        uint gap = RADIX / 2 >> stage;
        if ((leg & gap) == 0) {
            vec2 a = legs[leg], b = legs[leg | gap];
            legs[leg] = a + b;
            legs[leg | gap] = turned(a - b, leg % gap * 4 / gap);
        }
    }
    UNROLLED(leg, RADIX) {
        int place = int(bitfieldReverse(leg) >> 1 >> 31 - RADIX_BITS) * geometry.leg_strides[3];
        store(row_start(TARGET, row) + place, 0, run_of(Quad(BITS(legs[leg].xxxx), BITS(legs[leg].yyyy))));
    }
}
