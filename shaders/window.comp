// Pooling and depthwise convolution over [batch, y, x, channel]: each result combines the taps of a window.
//
// An item is a run of channels in PIXELS neighbouring results along x. It takes TAPS taps along x at a time, so that
// windows that overlap share their loads. The rows of the target are its pixels.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint items, trips;
    Divisor runs, groups;  // runs in a pixel, and groups of PIXELS along x
    Sliding y, x;
    int batch_stride, weight_strides[2];
    uint zero_points[2], neutral;
};

#include "include/tensors.glsl"
#include "include/program.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const uint OPCODE = OP_FLOAT_ADD;
layout(constant_id = 51) const bool WEIGHTED = false;
layout(constant_id = 52) const bool RESUME = false;  // go on from what the target holds
layout(constant_id = 53) const uint PIXELS = 1;
// If TAPS is over 1, the dilation is 1 and the stride is SHIFT.
layout(constant_id = 54) const uint TAPS = 1;
layout(constant_id = 55) const uint SHIFT = 1;

const uint INPUT = 0, WEIGHTS = 1;
const uint COLUMNS = (PIXELS - 1) * SHIFT + TAPS;

Run load_centred(uint source, int start) {
    Run run = load_run(source, start, RUN);
    if (OPCODE == OP_INT_ADD || OPCODE == OP_WIDE_ADD) UNROLLED(q, QUADS) run.quads[q].low -= geometry.zero_points[source];
    return run;
}

void work(uint item) {
    int channel = int(take_digit(item, geometry.runs) * RUN);
    uint first_pixel = take_digit(item, geometry.groups) * PIXELS, row = item * geometry.x.outputs.value + first_pixel;
    int top = geometry.y.origin + int(take_digit(item, geometry.y.outputs)) * geometry.y.stride;
    int left = geometry.x.origin + int(first_pixel) * geometry.x.stride;
    int image = offsets[INPUT] + int(item) * geometry.batch_stride + channel;

    Quad totals[PIXELS * QUADS], neutral = quad(uvec4(geometry.neutral));
    UNROLLED(p, PIXELS) UNROLLED(q, QUADS) {
        totals[p * QUADS + q] = RESUME ? stored_quad(row_start(TARGET, row + p) + channel + int(q * 4)) : neutral;
    }

    for (uint trip = 0; trip < geometry.y.taps.value * geometry.x.taps.value; trip++) {
        uint tap_y = trip, tap_x = take_digit(tap_y, geometry.x.taps) * TAPS;
        int y = top + int(tap_y) * geometry.y.dilation;
        uint width = uint(y) < uint(geometry.y.size) ? uint(geometry.x.size) : 0;
        Run columns[COLUMNS];
        UNROLLED(column, COLUMNS) {
            int x = left + int(tap_x) * geometry.x.dilation + int(column) * (TAPS > 1 ? 1 : geometry.x.stride);
            Run run = load_centred(INPUT, image + y * geometry.y.pitch + x * geometry.x.pitch);
            UNROLLED(q, QUADS) columns[column].quads[q] = choose(bvec4(uint(x) < width), run.quads[q], neutral);
        }
        UNROLLED(tap, TAPS) {
            int place = int(tap_y) * geometry.weight_strides[0] + int(tap_x + tap) * geometry.weight_strides[1];
            Run weights = load_centred(WEIGHTS, offsets[WEIGHTS] + place + channel);
            UNROLLED(p, PIXELS) UNROLLED(q, QUADS) {
                Quad term = columns[p * SHIFT + tap].quads[q], total = totals[p * QUADS + q];
                totals[p * QUADS + q] = WEIGHTED ? multiply_add(OPCODE, term.low, weights.quads[q].low, total) : combine(OPCODE, total, term);
            }
        }
    }

    UNROLLED(p, PIXELS) {
        Run results;
        UNROLLED(q, QUADS) results.quads[q] = as_sum(OPCODE, totals[p * QUADS + q]);
        finish(first_pixel + p < geometry.x.outputs.value, row + p, channel, results);
    }
}
