// MATMUL for GPUs: tiles of both operands pass through shared memory, and each invocation sums a block in registers.
//
// A workgroup of ACROSS x DOWN invocations computes TILE_ROWS x TILE_COLUMNS results. An invocation owns
// ROW_QUADS x COLUMN_QUADS blocks of 4 x 4, spread over the tile so that neighbours read neighbouring vec4s of shared
// memory. The next tiles are fetched into registers while the current ones are multiplied.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

// The defaults are the largest that lowering picks, because some translators to Metal size shared arrays by default.
layout(constant_id = 16) const uint ACROSS = 16;
layout(constant_id = 17) const uint DOWN = 16;
layout(constant_id = 18) const uint COLUMN_QUADS = 2;
layout(constant_id = 19) const uint ROW_QUADS = 2;
layout(constant_id = 20) const uint STEP = 16;  // k per tile
layout(local_size_x_id = 16, local_size_y_id = 17) in;

const uint INVOCATIONS = ACROSS * DOWN;
const uint ROWS = ROW_QUADS * 4;
const uint TILE_ROWS = DOWN * ROWS;
const uint TILE_COLUMNS = ACROSS * COLUMN_QUADS * 4;

// Each invocation stages whole 4 x 4 blocks of lhs, so that it can transpose them in registers, and single vec4s of rhs.
const uint LHS_BLOCKS = TILE_ROWS / 4 * (STEP / 4);
const uint LHS_ROUNDS = (LHS_BLOCKS + INVOCATIONS - 1) / INVOCATIONS;
const uint RHS_VECTORS = STEP * TILE_COLUMNS / 4;
const uint RHS_ROUNDS = (RHS_VECTORS + INVOCATIONS - 1) / INVOCATIONS;

// Both tiles are [k][vec4]. Two vec4s of padding after every fourth k spread the transposing stores over the banks.
const uint LHS_QUAD_PITCH = TILE_ROWS + 2;
shared vec4 lhs_tile[STEP / 4 * LHS_QUAD_PITCH];
shared vec4 rhs_tile[RHS_VECTORS];

mat4 lhs_staged[LHS_ROUNDS];
vec4 rhs_staged[RHS_ROUNDS];

uint lhs_tile_index(uint t, uint row_quad) {
    return t / 4 * LHS_QUAD_PITCH + t % 4 * (TILE_ROWS / 4) + row_quad;
}

void fetch_tiles(Slice slice, uint top, uint left, uint k) {
    UNROLLED(round, LHS_ROUNDS) {
        uint block = round * INVOCATIONS + gl_LocalInvocationIndex;
        uint row = top + block / (STEP / 4) * 4;
        if (block < LHS_BLOCKS) {
            UNROLLED(i, 4) lhs_staged[round][i] = load_lhs(slice, lhs_row(slice, row + i), k + block % (STEP / 4) * 4, 0);
        }
    }
    UNROLLED(round, RHS_ROUNDS) {
        uint vector = round * INVOCATIONS + gl_LocalInvocationIndex;
        uint columns_start = rhs_columns(slice, left + vector * 4 % TILE_COLUMNS);
        if (vector < RHS_VECTORS) rhs_staged[round] = load_rhs(slice, columns_start, k + vector * 4 / TILE_COLUMNS);
    }
}

void share_tiles() {
    UNROLLED(round, LHS_ROUNDS) {
        uint block = round * INVOCATIONS + gl_LocalInvocationIndex;
        mat4 by_k = transpose(lhs_staged[round]);
        if (block < LHS_BLOCKS) {
            UNROLLED(i, 4) lhs_tile[lhs_tile_index(block % (STEP / 4) * 4 + i, block / (STEP / 4))] = by_k[i];
        }
    }
    UNROLLED(round, RHS_ROUNDS) {
        uint vector = round * INVOCATIONS + gl_LocalInvocationIndex;
        if (vector < RHS_VECTORS) rhs_tile[vector] = rhs_staged[round];
    }
}

uint own_row(uint row) {
    return (row / 4 * DOWN + gl_LocalInvocationID.y) * 4 + row % 4;
}

uint own_column(uint quad) {
    return (quad * ACROSS + gl_LocalInvocationID.x) * 4;
}

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint top = first.row + gl_WorkGroupID.y * TILE_ROWS;
    uint left = first.column + gl_WorkGroupID.x * TILE_COLUMNS;

    vec4 sums[ROWS * COLUMN_QUADS];
    UNROLLED(row, ROWS) UNROLLED(quad, COLUMN_QUADS) {
        sums[row * COLUMN_QUADS + quad] = initial_sums(slice, top + own_row(row), left + own_column(quad));
    }

    fetch_tiles(slice, top, left, slice.k);
    for (uint k = slice.k; k < slice.k_end; k += STEP) {
        share_tiles();
        barrier();
        if (k + STEP < slice.k_end) fetch_tiles(slice, top, left, k + STEP);
        UNROLLED(t, STEP) {
            vec4 a[ROW_QUADS], b[COLUMN_QUADS];
            UNROLLED(quad, ROW_QUADS) a[quad] = lhs_tile[lhs_tile_index(t, own_row(quad * 4) / 4)];
            UNROLLED(quad, COLUMN_QUADS) b[quad] = rhs_tile[(t * TILE_COLUMNS + own_column(quad)) / 4];
            UNROLLED(row, ROWS) UNROLLED(quad, COLUMN_QUADS) {
                uint i = row * COLUMN_QUADS + quad;
                sums[i] = multiply_add(vec4(a[row / 4][row % 4]), b[quad], sums[i]);
            }
        }
        barrier();
    }

    UNROLLED(row, ROWS) UNROLLED(quad, COLUMN_QUADS) {
        store(slice, top + own_row(row), left + own_column(quad), sums[row * COLUMN_QUADS + quad]);
    }
}
