// Matrix products for GPUs: tiles of both operands pass through shared memory, and each invocation sums a block in registers.
//
// A workgroup of ACROSS x DOWN invocations computes TILE_ROWS x TILE_COLUMNS results. An invocation owns
// ROW_QUADS x COLUMN_QUADS blocks of 4 x 4, spread over the tile so that neighbours read neighbouring vec4s of shared
// memory. The next tiles are fetched into registers while the current ones are multiplied.
// With DOTS, what the tiles call one k is a word of four, and a product is the dot product of two words.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

#ifdef DOTS
#extension GL_EXT_integer_dot_product : require
#include "include/bytes.glsl"
const uint DEPTH = 4;
#else
const uint DEPTH = 1;
#endif

// The defaults are the largest that fit Apple's 32 KiB, because some translators to Metal size shared arrays by default.
layout(constant_id = 70) const uint ACROSS = 16;
layout(constant_id = 71) const uint DOWN = 16;
layout(constant_id = 72) const uint COLUMN_QUADS = 2;
layout(constant_id = 73) const uint ROW_QUADS = 2;
layout(constant_id = 74) const uint STEP = 16;  // k per tile
layout(constant_id = 75) const uint BUFFERS = 1;  // with two, a trip needs one barrier
layout(local_size_x_id = 70, local_size_y_id = 71) in;

const uint INVOCATIONS = ACROSS * DOWN;
const uint ROWS = ROW_QUADS * 4;
const uint TILE_ROWS = DOWN * ROWS;
const uint TILE_COLUMNS = ACROSS * COLUMN_QUADS * 4;

// Each invocation stages whole 4 x 4 blocks of lhs, so that it can transpose them in registers, and single vec4s of rhs.
const uint LHS_BLOCKS = TILE_ROWS / 4 * (STEP / 4);
const uint LHS_ROUNDS = (LHS_BLOCKS + INVOCATIONS - 1) / INVOCATIONS;
const uint RHS_VECTORS = STEP * TILE_COLUMNS / 4;
const uint RHS_ROUNDS = (RHS_VECTORS + INVOCATIONS - 1) / INVOCATIONS;

// Both tiles are [k][uvec4]. Two vec4s of padding after every fourth k spread the transposing stores over the banks.
const uint LHS_QUAD_PITCH = TILE_ROWS + 2;
const uint LHS_VECTORS = STEP / 4 * LHS_QUAD_PITCH;
shared uvec4 lhs_tile[BUFFERS * LHS_VECTORS];
shared uvec4 rhs_tile[BUFFERS * RHS_VECTORS];

Row lhs_rows[LHS_ROUNDS][4];
int rhs_starts[RHS_ROUNDS];
uvec4 lhs_staged[LHS_ROUNDS][4];
uvec4 rhs_staged[RHS_ROUNDS];

#ifdef DOTS
uvec4 lhs_vector(Slice slice, Row row, uint k) {
    uvec4 words;
    UNROLLED(i, 4) words[i] = packed_bytes(LHS, load_lhs(slice, row, k + 4 * i, 4).quads[0].low);
    return words;
}

uvec4 rhs_vector(Slice slice, int start, uint k) {
    uvec4 by_k[4], words;
    UNROLLED(t, 4) by_k[t] = load_rhs(slice, start, k + t);
    UNROLLED(i, 4) words[i] = packed_bytes(RHS, uvec4(by_k[0][i], by_k[1][i], by_k[2][i], by_k[3][i]));
    return words;
}

Quad with_products(uint a, uvec4 b, Quad sum) {
    UNROLLED(i, 4) sum.low[i] += uint(dotPacked4x8EXT(int(a), int(b[i])));
    return sum;
}
#else
#define lhs_vector(slice, row, k) load_lhs(slice, row, k, 4).quads[0].low
#define rhs_vector load_rhs
#define with_products(a, b, sum) multiply_add(OPCODE, uvec4(a), b, sum)
#endif

uint lhs_tile_index(uint side, uint t, uint row_quad) {
    return side * LHS_VECTORS + t / 4 * LHS_QUAD_PITCH + t % 4 * (TILE_ROWS / 4) + row_quad;
}

void locate_tiles(Slice slice, uint top, uint left) {
    UNROLLED(round, LHS_ROUNDS) UNROLLED(i, 4) {
        lhs_rows[round][i] = lhs_row(slice, top + (round * INVOCATIONS + gl_LocalInvocationIndex) / (STEP / 4) * 4 + i);
    }
    UNROLLED(round, RHS_ROUNDS) {
        rhs_starts[round] = rhs_columns(slice, left + (round * INVOCATIONS + gl_LocalInvocationIndex) * 4 % TILE_COLUMNS);
    }
}

void fetch_tiles(Slice slice, uint k) {
    UNROLLED(round, LHS_ROUNDS) {
        uint block = round * INVOCATIONS + gl_LocalInvocationIndex;
        if (block < LHS_BLOCKS) {
            UNROLLED(i, 4) lhs_staged[round][i] = lhs_vector(slice, lhs_rows[round][i], k + block % (STEP / 4) * 4 * DEPTH);
        }
    }
    UNROLLED(round, RHS_ROUNDS) {
        uint vector = round * INVOCATIONS + gl_LocalInvocationIndex;
        if (vector < RHS_VECTORS) rhs_staged[round] = rhs_vector(slice, rhs_starts[round], k + vector * 4 / TILE_COLUMNS * DEPTH);
    }
}

void share_tiles(uint side) {
    UNROLLED(round, LHS_ROUNDS) {
        uint block = round * INVOCATIONS + gl_LocalInvocationIndex;
        uvec4 by_k[4];
        UNROLLED(i, 4) UNROLLED(j, 4) by_k[i][j] = lhs_staged[round][j][i];
        if (block < LHS_BLOCKS) {
            UNROLLED(i, 4) lhs_tile[lhs_tile_index(side, block % (STEP / 4) * 4 + i, block / (STEP / 4))] = by_k[i];
        }
    }
    UNROLLED(round, RHS_ROUNDS) {
        uint vector = round * INVOCATIONS + gl_LocalInvocationIndex;
        if (vector < RHS_VECTORS) rhs_tile[side * RHS_VECTORS + vector] = rhs_staged[round];
    }
}

uint own_row(uint row) {
    return (row / 4 * DOWN + gl_LocalInvocationID.y) * 4 + row % 4;
}

uint own_column(uint block) {
    return (block * ACROSS + gl_LocalInvocationID.x) * 4;
}

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint top = gl_WorkGroupID.y * TILE_ROWS;
    uint left = gl_WorkGroupID.x * TILE_COLUMNS;

    Quad sums[ROWS * COLUMN_QUADS];
    UNROLLED(row, ROWS) UNROLLED(block, COLUMN_QUADS) {
        sums[row * COLUMN_QUADS + block] = initial_sums(slice, top + own_row(row), left + own_column(block));
    }

#ifdef DOTS
    Quad row_excess[ROW_QUADS], column_excess[COLUMN_QUADS];
    UNROLLED(block, ROW_QUADS) row_excess[block] = quad(uvec4(0));
    UNROLLED(block, COLUMN_QUADS) column_excess[block] = quad(uvec4(-product_of_shifts(slice, STEP * DEPTH)));
#endif

    locate_tiles(slice, top, left);
    fetch_tiles(slice, slice.k);
    for (uint k = slice.k, side = 0; k < slice.k_end; k += STEP * DEPTH, side = BUFFERS - 1 - side) {
        share_tiles(side);
        barrier();
        if (k + STEP * DEPTH < slice.k_end) fetch_tiles(slice, k + STEP * DEPTH);
        UNROLLED(t, STEP) {
            uvec4 a[ROW_QUADS], b[COLUMN_QUADS];
            UNROLLED(block, ROW_QUADS) a[block] = lhs_tile[lhs_tile_index(side, t, own_row(block * 4) / 4)];
            UNROLLED(block, COLUMN_QUADS) b[block] = rhs_tile[side * RHS_VECTORS + (t * TILE_COLUMNS + own_column(block)) / 4];
            UNROLLED(row, ROWS) UNROLLED(block, COLUMN_QUADS) {
                uint i = row * COLUMN_QUADS + block;
                sums[i] = with_products(a[row / 4][row % 4], b[block], sums[i]);
            }
#ifdef DOTS
            if (SHIFTS_RHS) UNROLLED(i, ROW_QUADS) row_excess[i] = with_products(packed_bytes(RHS, uvec4(0)), a[i], row_excess[i]);
            if (SHIFTS_LHS) UNROLLED(i, COLUMN_QUADS) column_excess[i] = with_products(packed_bytes(LHS, uvec4(0)), b[i], column_excess[i]);
#endif
        }
        if (BUFFERS == 1) barrier();
    }

    UNROLLED(row, ROWS) UNROLLED(block, COLUMN_QUADS) {
        Quad total = sums[row * COLUMN_QUADS + block];
#ifdef DOTS
        total.low -= row_excess[row / 4].low[row % 4] + column_excess[block].low;
#endif
        store_sums(slice, top + own_row(row), left + own_column(block), total);
    }
}
