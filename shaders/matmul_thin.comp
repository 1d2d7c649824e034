// Matrix products where tiles would be mostly empty: matrix-vector products either way round, and batches of small matrices.
//
// The blocks of ROWS x 4 results are numbered across columns, then rows, then slices, and a workgroup takes BLOCKS of
// them. SPLIT_K invocations take turns along k on each block, then add their sums up in shared memory.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

// The defaults are the largest that lowering picks, because some translators to Metal size shared arrays by default.
layout(constant_id = 70) const uint BLOCKS = 8;
layout(constant_id = 71) const uint SPLIT_K = 16;  // a power of two
layout(constant_id = 72) const uint ROWS = 8;
layout(local_size_x_id = 70, local_size_y_id = 71) in;

// rhs is one column, contiguous along k, so the four components of a sum hold four values of k instead of four columns.
layout(constant_id = 73) const bool RHS_IS_VECTOR = false;

// Splitting k is for sums of 32 bits.
shared uvec4 partial_sums[SPLIT_K > 1 ? ROWS * SPLIT_K * BLOCKS : 1];

Quad sums[ROWS];

void accumulate(Slice slice, uint top, uint left) {
    int columns_start = rhs_columns(slice, left);
    Row rows[ROWS];
    UNROLLED(row, ROWS) rows[row] = lhs_row(slice, top + row);

    for (uint k = slice.k + gl_LocalInvocationID.y * 4; k < slice.k_end; k += SPLIT_K * 4) {
        uvec4 b[4], column = zero_past_end(slice, centred(RHS, load_run(RHS, columns_start + int(k), 4).quads[0]), k);
        UNROLLED(t, 4) b[t] = load_rhs(slice, columns_start, k + t);
        UNROLLED(row, ROWS) {
            uvec4 a = load_lhs(slice, rows[row], k, 4).quads[0].low;
            if (RHS_IS_VECTOR) {
                sums[row] = multiply_add(OPCODE, a, column, sums[row]);
            } else {
                UNROLLED(t, 4) sums[row] = multiply_add(OPCODE, uvec4(a[t]), b[t], sums[row]);
            }
        }
    }
}

// Leaves the totals with the first thread of each block.
void add_up_threads() {
    uint own = gl_LocalInvocationIndex;
    [[unroll]] for (uint keep = SPLIT_K / 2; keep > 0; keep /= 2) {
        if (gl_LocalInvocationID.y / keep == 1) {
            UNROLLED(row, ROWS) partial_sums[row * SPLIT_K * BLOCKS + own] = sums[row].low;
        }
        barrier();
        if (gl_LocalInvocationID.y < keep) {
            UNROLLED(row, ROWS) sums[row] = combine(OPCODE, sums[row], quad(partial_sums[(row * SPLIT_K + keep) * BLOCKS + own]));
        }
    }
}

void main() {
    uint across = ceil_div(SIZE(N, n), 4), down = ceil_div(SIZE(M, m), ROWS);
    uint count = across * down * SIZE(BATCH, batches) * (SLICED ? geometry.slices.value : 1);
    // Spare invocations repeat the last block, since all must reach the barriers.
    uint block = min(gl_GlobalInvocationID.x, count - 1);
    Slice slice = slice_at(block / (across * down));
    uint top = block / across % down * ROWS, left = block % across * 4;
    bool leads = gl_GlobalInvocationID.x < count && gl_LocalInvocationID.y == 0;

    bvec4 resumed = bvec4(leads, bvec3(leads && !RHS_IS_VECTOR));
    UNROLLED(row, ROWS) sums[row] = choose(resumed, initial_sums(slice, top + row, left), quad(uvec4(0)));
    accumulate(slice, top, left);
    add_up_threads();
    UNROLLED(row, ROWS) {
        if (leads) store_sums(slice, top + row, left, RHS_IS_VECTOR ? combine_lanes(OPCODE, sums[row]) : sums[row]);
    }
}
