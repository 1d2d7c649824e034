// MATMUL where tiles would be mostly empty: matrix-vector products either way round, and batches of small matrices.
//
// The blocks of ROWS x 4 results are numbered across columns, then rows, then slices, and a workgroup takes BLOCKS of
// them. SHARERS invocations take turns along k on each block, then add their sums up in shared memory.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

// The defaults are the largest that lowering picks, because some translators to Metal size shared arrays by default.
layout(constant_id = 16) const uint BLOCKS = 8;
layout(constant_id = 17) const uint SHARERS = 16;  // a power of two
layout(constant_id = 18) const uint ROWS = 8;
layout(local_size_x_id = 16, local_size_y_id = 17) in;

#ifdef MODE_strict
const bool RHS_IS_VECTOR = false;
#else
// A single column is contiguous along k, so the four components of a sum hold four values of k instead of four columns.
const bool RHS_IS_VECTOR = N == 1 && PANEL == 0;
#endif

shared vec4 partial_sums[SHARERS > 1 ? ROWS * SHARERS * BLOCKS : 1];

vec4 sums[ROWS];

void accumulate(Slice slice, uint top, uint left) {
    uint columns_start = rhs_columns(slice, left);
    uint row_starts[ROWS];
    UNROLLED(row, ROWS) row_starts[row] = lhs_row(slice, top + row);

    for (uint k = slice.k + gl_LocalInvocationID.y * 4; k < slice.k_end; k += SHARERS * 4) {
        if (RHS_IS_VECTOR) {
            vec4 b = zero_past_end(slice, LOAD(rhs, LHS_ALIGNED, columns_start + k, 0), k);
            UNROLLED(row, ROWS) sums[row] = multiply_add(load_lhs(slice, row_starts[row], k, 0), b, sums[row]);
        } else {
            vec4 b[4];
            UNROLLED(t, 4) b[t] = load_rhs(slice, columns_start, k + t);
            UNROLLED(row, ROWS) {
                vec4 a = load_lhs(slice, row_starts[row], k, 0);
                UNROLLED(t, 4) sums[row] = multiply_add(vec4(a[t]), b[t], sums[row]);
            }
        }
    }
}

// Leaves the totals with the first sharer.
void add_up_sharers() {
    uint own = gl_LocalInvocationIndex;
    [[unroll]] for (uint keep = SHARERS / 2; keep > 0; keep /= 2) {
        if (gl_LocalInvocationID.y / keep == 1) {
            UNROLLED(row, ROWS) partial_sums[row * SHARERS * BLOCKS + own] = sums[row];
        }
        barrier();
        if (gl_LocalInvocationID.y < keep) {
            UNROLLED(row, ROWS) sums[row] += partial_sums[(row * SHARERS + keep) * BLOCKS + own];
        }
    }
}

void main() {
    uint across = ceil_div(end.column - first.column, 4), down = ceil_div(end.row - first.row, ROWS);
    uint count = across * down * (end.batch - first.batch) * slices_in_box();
    // Spare invocations repeat the last block, since all must reach the barriers.
    uint block = min(gl_GlobalInvocationID.x, count - 1);
    Slice slice = slice_at(block / (across * down));
    uint top = first.row + block / across % down * ROWS;
    uint left = first.column + block % across * 4;
    bool leads = gl_GlobalInvocationID.x < count && gl_LocalInvocationID.y == 0;

    UNROLLED(row, ROWS) {
        sums[row] = RESUME && leads ? initial_sums(slice, top + row, left) : vec4(0);
        if (RHS_IS_VECTOR) sums[row].yzw = vec3(0);
    }
    accumulate(slice, top, left);
    add_up_sharers();
    UNROLLED(row, ROWS) {
        if (RHS_IS_VECTOR) sums[row].x += sums[row].y + sums[row].z + sums[row].w;
        if (leads) store(slice, top + row, left, sums[row]);
    }
}
