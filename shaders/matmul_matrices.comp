// Matrix products on cooperative matrices, for FP16, FP8 and 8-bit integers.
//
// A workgroup is ACROSS x DOWN subgroups, each of which sums MATRICES_ACROSS x MATRICES_DOWN matrices of results. Tiles of
// both operands pass through shared memory, row by row, and the next are fetched while the current ones are multiplied.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"
#include "include/matrices.glsl"
#include "include/bytes.glsl"

layout(constant_id = 70) const uint INVOCATIONS = 128;
layout(constant_id = 71) const uint ACROSS = 2;
layout(constant_id = 72) const uint DOWN = 2;
layout(constant_id = 73) const uint MATRICES_ACROSS = 2;
layout(constant_id = 74) const uint MATRICES_DOWN = 2;
layout(constant_id = 75) const uint STEP = 32;    // k per tile
layout(constant_id = 76) const uint LOAD = 8;     // elements of lhs that an invocation loads at once
layout(constant_id = 77) const uint BUFFERS = 1;  // with two, a trip needs one barrier
layout(local_size_x_id = 70) in;

const uint SUBGROUP = INVOCATIONS / (ACROSS * DOWN);
const uint TILE_ROWS = DOWN * MATRICES_DOWN * MATRIX_M, TILE_COLUMNS = ACROSS * MATRICES_ACROSS * MATRIX_N;
const uint LHS_PITCH = STEP / PER_WORD + SKEW, RHS_PITCH = TILE_COLUMNS / PER_WORD + SKEW;
const uint LHS_WORDS = TILE_ROWS * LHS_PITCH, RHS_WORDS = STEP * RHS_PITCH, MATRIX_WORDS = MATRIX_M * MATRIX_N;
const uint LHS_LOADS = TILE_ROWS * STEP / LOAD, RHS_LOADS = STEP * TILE_COLUMNS / 4;
const uint LHS_ROUNDS = (LHS_LOADS + INVOCATIONS - 1) / INVOCATIONS, RHS_ROUNDS = (RHS_LOADS + INVOCATIONS - 1) / INVOCATIONS;

shared uint lhs_tiles[BUFFERS * LHS_WORDS];
shared uint rhs_tiles[BUFFERS * RHS_WORDS];
shared uint finished[ACROSS * DOWN * MATRIX_WORDS];  // one matrix of each subgroup, on its way to the epilogue

Row lhs_rows[LHS_ROUNDS];
int rhs_starts[RHS_ROUNDS];
uvec2 lhs_staged[LHS_ROUNDS * LOAD / 4], rhs_staged[RHS_ROUNDS];

uint own_load(uint round) {
    return round * INVOCATIONS + gl_LocalInvocationIndex;
}

uvec2 packed_quad(uint source, uvec4 factors) {
    return PER_WORD == 4 ? uvec2(packed_bytes(source, factors), 0) : packed_halves(factors);
}

void fetch_tiles(Slice slice, uint k) {
    UNROLLED(round, LHS_ROUNDS) if (own_load(round) < LHS_LOADS) {
        Run run = load_lhs(slice, lhs_rows[round], k + own_load(round) * LOAD % STEP, LOAD);
        UNROLLED(q, LOAD / 4) lhs_staged[round * LOAD / 4 + q] = packed_quad(LHS, run.quads[q].low);
    }
    UNROLLED(round, RHS_ROUNDS) if (own_load(round) < RHS_LOADS) {
        rhs_staged[round] = packed_quad(RHS, load_rhs(slice, rhs_starts[round], k + own_load(round) * 4 / TILE_COLUMNS));
    }
}

void share_tiles(uint side) {
    UNROLLED(round, LHS_ROUNDS) if (own_load(round) < LHS_LOADS) {
        uint first = own_load(round) * LOAD, at = side * LHS_WORDS + first / STEP * LHS_PITCH + first % STEP / PER_WORD;
        UNROLLED(q, LOAD / 4) UNROLLED(w, 4 / PER_WORD) lhs_tiles[at + q * 4 / PER_WORD + w] = lhs_staged[round * LOAD / 4 + q][w];
    }
    UNROLLED(round, RHS_ROUNDS) if (own_load(round) < RHS_LOADS) {
        uint first = own_load(round) * 4, at = side * RHS_WORDS + first / TILE_COLUMNS * RHS_PITCH + first % TILE_COLUMNS / PER_WORD;
        UNROLLED(w, 4 / PER_WORD) rhs_tiles[at + w] = rhs_staged[round][w];
    }
}

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint top = gl_WorkGroupID.y * TILE_ROWS, left = gl_WorkGroupID.x * TILE_COLUMNS;
    uint own_top = gl_SubgroupID / ACROSS * MATRICES_DOWN * MATRIX_M, own_left = gl_SubgroupID % ACROSS * MATRICES_ACROSS * MATRIX_N;
    UNROLLED(round, LHS_ROUNDS) lhs_rows[round] = lhs_row(slice, top + own_load(round) * LOAD / STEP);
    UNROLLED(round, RHS_ROUNDS) rhs_starts[round] = rhs_columns(slice, left + own_load(round) * 4 % TILE_COLUMNS);

    Sums sums[MATRICES_DOWN * MATRICES_ACROSS], row_excess[MATRICES_DOWN], column_excess[MATRICES_ACROSS];
    UNROLLED(i, MATRICES_DOWN * MATRICES_ACROSS) sums[i] = Sums(0);
    UNROLLED(i, MATRICES_DOWN) row_excess[i] = Sums(0);
    UNROLLED(j, MATRICES_ACROSS) column_excess[j] = Sums(0);
    Left lhs_shifts = Left(FACTOR(int(shift_of(LHS))));
    Right rhs_shifts = Right(FACTOR(int(shift_of(RHS))));

    fetch_tiles(slice, slice.k);
    for (uint k = slice.k, side = 0; k < slice.k_end; k += STEP, side = BUFFERS - 1 - side) {
        share_tiles(side);
        barrier();
        if (k + STEP < slice.k_end) fetch_tiles(slice, k + STEP);
        UNROLLED(t, STEP / MATRIX_K) {
            Right b[MATRICES_ACROSS];
            UNROLLED(j, MATRICES_ACROSS) {
                uint at = side * RHS_WORDS + t * MATRIX_K * RHS_PITCH + (own_left + j * MATRIX_N) / PER_WORD;
                coopMatLoad(b[j], rhs_tiles, at, RHS_PITCH, BY_ROWS);
                if (SHIFTS_LHS) column_excess[j] = coopMatMulAdd(lhs_shifts, b[j], column_excess[j]);
            }
            UNROLLED(i, MATRICES_DOWN) {
                Left a;
                coopMatLoad(a, lhs_tiles, side * LHS_WORDS + (own_top + i * MATRIX_M) * LHS_PITCH + t * MATRIX_K / PER_WORD, LHS_PITCH, BY_ROWS);
                if (SHIFTS_RHS) row_excess[i] = coopMatMulAdd(a, rhs_shifts, row_excess[i]);
                UNROLLED(j, MATRICES_ACROSS) sums[i * MATRICES_ACROSS + j] = coopMatMulAdd(a, b[j], sums[i * MATRICES_ACROSS + j]);
            }
        }
        if (BUFFERS == 1) barrier();
    }

    // Which invocation holds which element of a matrix is the driver's secret, so the sums go through shared memory.
    uint own = gl_SubgroupID * MATRIX_WORDS;
    UNROLLED(i, MATRICES_DOWN) UNROLLED(j, MATRICES_ACROSS) {
        Sums total = sums[i * MATRICES_ACROSS + j];
        if (PER_WORD == 4) total = total - row_excess[i] - column_excess[j] + Sums(SUM(product_of_shifts(slice, STEP)));
        coopMatStore(total, finished, own, MATRIX_N, BY_ROWS);
        subgroupBarrier();
        [[dont_unroll]] for (uint at = 4 * gl_SubgroupInvocationID; at < MATRIX_WORDS; at += 4 * SUBGROUP) {
            uint row = top + own_top + i * MATRIX_M + at / MATRIX_N, column = left + own_left + j * MATRIX_N + at % MATRIX_N;
            Quad four = quad(uvec4(finished[own + at], finished[own + at + 1], finished[own + at + 2], finished[own + at + 3]));
            store_sums(slice, row, column, RESUME ? combine(OPCODE, initial_sums(slice, row, column), four) : four);
        }
        subgroupBarrier();
    }
}
