// MATMUL for CPU-class devices, where a subgroup is one SIMD register, loads are dear and shuffles are cheap.
//
// A workgroup is one subgroup, and computes ROWS x (LANES * VECTORS * 4) results. Each lane owns VECTORS groups of four
// columns in all those rows. It loads its own columns of rhs, but only one row in LANES of lhs: shuffles hand it the rest.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

layout(constant_id = 16) const uint LANES = 8;
layout(constant_id = 17) const uint ROWS = 32;
layout(constant_id = 18) const uint VECTORS = 1;
layout(constant_id = 19) const uint STEP = 8;  // k per trip: 4 or 8
layout(local_size_x_id = 16) in;

const uint ROW_GROUPS = (ROWS + LANES - 1) / LANES;

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint lane = gl_SubgroupInvocationID;
    uint top = first.row + gl_WorkGroupID.y * ROWS;
    uint left = first.column + (gl_WorkGroupID.x * LANES * VECTORS + lane) * 4;

    uint row_starts[ROW_GROUPS], column_starts[VECTORS];
    UNROLLED(group, ROW_GROUPS) row_starts[group] = lhs_row(slice, top + group * LANES + lane);
    UNROLLED(v, VECTORS) column_starts[v] = rhs_columns(slice, left + v * LANES * 4);

    vec4 sums[ROWS * VECTORS];
    UNROLLED(row, ROWS) UNROLLED(v, VECTORS) sums[row * VECTORS + v] = initial_sums(slice, top + row, left + v * LANES * 4);

    for (uint k = slice.k; k < slice.k_end; k += STEP) {
        vec4 b[STEP * VECTORS];
        UNROLLED(t, STEP) UNROLLED(v, VECTORS) b[t * VECTORS + v] = load_rhs(slice, column_starts[v], k + t);

        vec4 own_row[STEP / 4];
        UNROLLED(row, ROWS) {
            if (row % LANES == 0) {
                UNROLLED(quad, STEP / 4) own_row[quad] = load_lhs(slice, row_starts[row / LANES], k, quad * 4);
            }
            UNROLLED(t, STEP) {
                vec4 a = vec4(subgroupShuffle(own_row[t / 4][t % 4], row % LANES));
                UNROLLED(v, VECTORS) sums[row * VECTORS + v] = multiply_add(a, b[t * VECTORS + v], sums[row * VECTORS + v]);
            }
        }
    }

    UNROLLED(row, ROWS) UNROLLED(v, VECTORS) store(slice, top + row, left + v * LANES * 4, sums[row * VECTORS + v]);
}
