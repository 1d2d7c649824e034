// The operands of result[batch, M, N] = lhs[batch, M, K] * rhs[batch, K, N], as every matrix-multiply kernel sees them.
//
// In a convolution, a row of lhs is the patch of the input under one result, read in place. The patch is a list of
// segments, each contiguous in memory and filled up with zeros to a whole number of loads. Along the last of the AXES,
// positions count elements, not pixels.
//
// k may be cut into slices, each summed on its own. The rows of the target then count batch, slice and M.

struct Geometry {
    uint batches, m, n, k;
    Divisor slices;
    uint slice_depth;
    int lhs_batch_stride, lhs_row_stride;  // a convolution's "row" stride is that between images
    // rhs lies in panels of columns. One that is not packed is a single panel.
    int rhs_batch_stride, rhs_panel_stride, rhs_k_stride;
    Divisor panel;
    uint zero_points[2];
    uint zero;  // but not to the compiler
    Sliding axes[3];
    Divisor segment;      // filled up
    uint segment_length;  // before that
    uint first_k;         // of the patch
};

#include "tensors.glsl"
#include "program.glsl"

// Sizes that are not 0 here are known to the compiler.
layout(constant_id = 50) const uint BATCH = 0;
layout(constant_id = 51) const uint M = 0;
layout(constant_id = 52) const uint N = 0;
layout(constant_id = 53) const uint K = 0;
layout(constant_id = 54) const uint OPCODE = OP_FLOAT_ADD;  // that adds up products
layout(constant_id = 55) const bool SLICED = false;
layout(constant_id = 56) const bool RAGGED = true;   // k does not end on a step of the kernel's loop
layout(constant_id = 57) const bool RESUME = false;  // the sums go on from what the target holds
layout(constant_id = 58) const uint AXES = 0;        // along which a convolution slides
layout(constant_id = 59) const bool WHOLE_LOADS = true;  // no load from a patch lies partly in padding
// Narrow weights are packed so that one vector holds four columns at this many values of k.
layout(constant_id = 60) const uint RHS_DEPTH = 1;

const uint LHS = 0, RHS = 1;

#define SIZE(fixed, given) (fixed != 0 ? fixed : geometry.given)

// One slice of one matrix of the batch.
struct Slice {
    uint batch, k, k_end, first_row;
};

Slice slice_at(uint index) {
    uint first_row = index * SIZE(M, m);
    if (!SLICED) return Slice(index, 0, SIZE(K, k), first_row);
    uint k = take_digit(index, geometry.slices) * geometry.slice_depth;
    return Slice(index, k, min(k + geometry.slice_depth, SIZE(K, k)), first_row);
}

struct Row {
    int start;
    ivec3 corner;  // of its patch
};

Row lhs_row(Slice slice, uint row) {
    Row found = Row(offsets[LHS] + int(slice.batch) * geometry.lhs_batch_stride, ivec3(0));
    UNROLLED(i, AXES) {
        Sliding axis = geometry.axes[AXES - 1 - i];
        found.corner[i] = axis.origin + int(take_digit(row, axis.outputs)) * axis.stride;
        found.start += found.corner[i] * axis.pitch;
    }
    found.start += int(row) * geometry.lhs_row_stride;
    return found;
}

// Where four columns of rhs start.
int rhs_columns(Slice slice, uint column) {
    int within = int(take_digit(column, geometry.panel) * RHS_DEPTH);
    return offsets[RHS] + int(slice.batch) * geometry.rhs_batch_stride + int(column) * geometry.rhs_panel_stride + within;
}

uvec4 centred(uint source, Quad stored) {
    return OPCODE == OP_FLOAT_ADD ? stored.low : stored.low - geometry.zero_points[source];
}

uvec4 zero_past_end(Slice slice, uvec4 along_k, uint k) {
    return RAGGED ? mix(uvec4(0), along_k, lessThan(k + uvec4(LANE), uvec4(slice.k_end))) : along_k;
}

// `count` elements of a row, from k on, in the low halves. They are zero in padding and past the slice.
Run load_lhs(Slice slice, Row row, uint k, uint count) {
    int start = row.start + int(k), x = 0;
    uint x_end = ~0u, left = ~0u;
    if (AXES > 0) {
        uint tap = k + geometry.first_k, within = take_digit(tap, geometry.segment);
        start = row.start + int(within);
        left = geometry.segment_length - within;
        UNROLLED(i, AXES) {
            Sliding axis = geometry.axes[AXES - 1 - i];
            int moved = int(i == AXES - 1 ? tap : take_digit(tap, axis.taps)) * axis.dilation;
            start += moved * axis.pitch;
            if (i == 0) {
                x = row.corner[0] + moved + int(within);
                x_end = uint(axis.size);
            } else if (uint(row.corner[i] + moved) >= uint(axis.size)) {
                x_end = 0;
            }
        }
    }
    Run run = load_run(LHS, start, count);
    UNROLLED(q, 2) {
        uvec4 values = centred(LHS, run.quads[q]), ahead = WHOLE_LOADS ? uvec4(0) : q * 4 + uvec4(LANE);
        if (AXES > 0) values = mix(uvec4(0), values, lessThan(uint(x) + ahead, uvec4(x_end)));
        if (!WHOLE_LOADS) values = mix(uvec4(0), values, lessThan(ahead, uvec4(left)));
        run.quads[q].low = zero_past_end(slice, values, k + q * 4);
    }
    return run;
}

// Four columns at each of RHS_DEPTH values of k, in the low halves. They are zero past the slice.
Run load_rhs_group(Slice slice, int columns_start, uint k) {
    Run run = load_run(RHS, columns_start + int(k) * geometry.rhs_k_stride, 4 * RHS_DEPTH);
    UNROLLED(t, RHS_DEPTH) run.quads[t].low = mix(uvec4(0), centred(RHS, run.quads[t]), bvec4(!RAGGED || k + t < slice.k_end));
    return run;
}

uvec4 load_rhs(Slice slice, int columns_start, uint k) {
    return load_rhs_group(slice, columns_start, k).quads[0].low;
}

Quad initial_sums(Slice slice, uint row, uint column) {
    return RESUME ? stored_quad(row_start(TARGET, slice.first_row + row) + int(column)) : quad(uvec4(0));
}

void store_sums(Slice slice, uint row, uint column, Quad sums) {
    finish(all(lessThan(uvec2(row, column), uvec2(SIZE(M, m), SIZE(N, n)))), slice.first_row + row, int(column), run_of(as_sum(OPCODE, sums)));
}
