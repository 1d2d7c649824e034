// Matrix products for CPU-class devices, where a subgroup is one SIMD register, loads are dear and shuffles are cheap.
//
// A workgroup is one subgroup, and computes ROWS x (LANES * VECTORS * 4) results. Each lane owns VECTORS groups of four
// columns in all those rows. It loads its own columns of rhs, but only one row in LANES of lhs: shuffles hand it the rest.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

layout(constant_id = 70) const uint LANES = 8;
layout(constant_id = 71) const uint ROWS = 32;
layout(constant_id = 72) const uint VECTORS = 1;
layout(constant_id = 73) const uint STEP = 8;  // k per trip: 4 or 8
layout(local_size_x_id = 70) in;

const uint ROW_GROUPS = (ROWS + LANES - 1) / LANES;

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint lane = gl_SubgroupInvocationID;
    uint top = gl_WorkGroupID.y * ROWS;
    uint left = (gl_WorkGroupID.x * LANES * VECTORS + lane) * 4;

    Row rows[ROW_GROUPS];
    int column_starts[VECTORS];
    UNROLLED(group, ROW_GROUPS) rows[group] = lhs_row(slice, top + group * LANES + lane);
    UNROLLED(v, VECTORS) column_starts[v] = rhs_columns(slice, left + v * LANES * 4);

    Quad sums[ROWS * VECTORS];
    UNROLLED(row, ROWS) UNROLLED(v, VECTORS) sums[row * VECTORS + v] = initial_sums(slice, top + row, left + v * LANES * 4);

    for (uint k = slice.k; k < slice.k_end; k += STEP) {
        uvec4 b[STEP * VECTORS];
        UNROLLED(t, STEP) UNROLLED(v, VECTORS) b[t * VECTORS + v] = load_rhs(slice, column_starts[v], k + t);

        Run own_row;
        UNROLLED(row, ROWS) {
            if (row % LANES == 0) own_row = load_lhs(slice, rows[row / LANES], k, STEP);
            UNROLLED(t, STEP) {
                uvec4 a = uvec4(subgroupShuffle(own_row.quads[t / 4].low[t % 4], row % LANES));
                UNROLLED(v, VECTORS) sums[row * VECTORS + v] = multiply_add(OPCODE, a, b[t * VECTORS + v], sums[row * VECTORS + v]);
            }
        }
    }

    UNROLLED(row, ROWS) UNROLLED(v, VECTORS) store_sums(slice, top + row, left + v * LANES * 4, sums[row * VECTORS + v]);
}
