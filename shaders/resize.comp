// RESIZE over [batch, y, x, channel]. An item is a run of channels in one result. The rows of the target are its pixels.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

// Result o samples the source at (origin + o * step) / unit - 1, where the 1 keeps the division's operand positive.
struct Sampling {
    Divisor outputs, unit;
    uint origin, step;
    int last, pitch;
};

struct Geometry {
    uint items, trips;
    Divisor runs;  // in a pixel
    Sampling y, x;
    int batch_stride;
};

#include "include/tensors.glsl"
#include "include/arithmetic.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const uint OPCODE = 0;  // that adds up the four corners; 0 takes the nearest

const uint SOURCE = 0;

struct Neighbours {
    ivec2 displacements;
    uvec2 weights;  // out of the unit; for floats, out of 1
    int nearest;
};

Neighbours neighbours(Sampling axis, uint result) {
    uint whole = axis.origin + result * axis.step, part = take_digit(whole, axis.unit);
    ivec2 displacements = clamp(int(whole) + ivec2(-1, 0), 0, axis.last) * axis.pitch;
    uvec2 weights = uvec2(axis.unit.value - part, part);
    if (OPCODE == OP_FLOAT_ADD) weights = BITS(vec2(ivec2(weights)) / float(axis.unit.value));
    if (OPCODE == OP_FLOAT_ADD && part == 0) weights.x = ONE;  // a quotient may be inexact, and a sample on a pixel must not be
    return Neighbours(displacements, weights, 2 * part >= axis.unit.value ? displacements.y : displacements.x);
}

void work(uint item) {
    int channel = int(take_digit(item, geometry.runs) * RUN);
    uint row = item;
    Neighbours x = neighbours(geometry.x, take_digit(item, geometry.x.outputs));
    Neighbours y = neighbours(geometry.y, take_digit(item, geometry.y.outputs));
    int image = offsets[SOURCE] + int(item) * geometry.batch_stride + channel;

    Run results = run_of(quad(uvec4(OPCODE == OP_FLOAT_ADD ? SIGN : 0)));  // adding -0 changes nothing, not even a sign
    if (OPCODE == 0) {
        results = load_run(SOURCE, image + y.nearest + x.nearest, RUN);
    } else {
        UNROLLED(i, 2) UNROLLED(j, 2) {
            Run corner = load_run(SOURCE, image + y.displacements[i] + x.displacements[j], RUN);
            uint weight = OPCODE == OP_FLOAT_ADD ? BITS(F(y.weights[i]) * F(x.weights[j])) : y.weights[i] * x.weights[j];
            UNROLLED(q, QUADS) {
                ivec4 high, low;
                imulExtended(ivec4(corner.quads[q].low), ivec4(weight), high, low);
                results.quads[q] = OPCODE == OP_WIDE_ADD ? wide_add(results.quads[q], Quad(uvec4(low), uvec4(high)))
                                                         : multiply_add(OPCODE, corner.quads[q].low, uvec4(weight), results.quads[q]);
            }
        }
    }
    store(row_start(TARGET, row), channel, results);
}
