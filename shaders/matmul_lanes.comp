// Matrix products for CPU-class devices, where a subgroup is one SIMD register, loads are dear and shuffles are cheap.
//
// A workgroup is one subgroup, and each lane sums ROWS rows of VECTORS groups of four columns. The lanes lie side by side
// along the columns, or along the rows if DOWN. Each loads its own part of that operand. The other operand is the same
// for all, so each loads only one part in LANES of it, and shuffles hand it the rest.
// Workgroups: x along columns, y along rows, z along slices.
#version 460
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/common.glsl"
#include "include/float_modes.glsl"
#include "include/matmul.glsl"

layout(constant_id = 70) const uint LANES = 8;
layout(constant_id = 71) const uint ROWS = 32;
layout(constant_id = 72) const uint VECTORS = 1;
layout(constant_id = 73) const uint STEP = 8;  // k per trip: 4, 8 or 16
layout(constant_id = 74) const bool DOWN = false;
layout(constant_id = 75) const uint BURST = 1;  // the rows that one trip of the epilogue finishes
layout(constant_id = 76) const bool FUSES = true;  // the driver has a fused multiply-add
layout(local_size_x_id = 70) in;

// How far apart a lane's rows are, and its groups of columns.
const uint ROW_GAP = DOWN ? LANES : 1, COLUMN_GAP = DOWN ? 4 : 4 * LANES;

const uint LOAD = STEP < 8 ? STEP : 8;  // elements of lhs

Quad sums[ROWS * VECTORS];

// Fused, floats multiply faster than integers, and FP32 holds any sum of this many products of 8-bit differences exactly.
const bool VIA_FLOATS = (FUSES ? OPCODE : 0) == OP_INT_ADD;
const uint EXACT_TERMS = 256;
const uint ADDITION = VIA_FLOATS ? OP_FLOAT_ADD : OPCODE;

uvec4 factor(uvec4 loaded) {
    return VIA_FLOATS ? BITS(vec4(ivec4(loaded))) : loaded;
}

const uint ROW_LOADS = (ROWS + LANES - 1) / LANES;

void step_across(Slice slice, Row rows[ROW_LOADS], int column_starts[VECTORS], uint k) {
    uvec4 b[STEP * VECTORS];
    UNROLLED(group, STEP / RHS_DEPTH) UNROLLED(v, VECTORS) {
        Run run = load_rhs_group(slice, column_starts[v], k + group * RHS_DEPTH);
        UNROLLED(t, RHS_DEPTH) b[(group * RHS_DEPTH + t) * VECTORS + v] = factor(run.quads[t].low);
    }

    uvec4 own_row[STEP / 4];
    UNROLLED(row, ROWS) {
        if (row % LANES == 0) UNROLLED(i, STEP / LOAD) {
            Run run = load_lhs(slice, rows[row / LANES], k + i * LOAD, LOAD);
            UNROLLED(q, LOAD / 4) own_row[i * LOAD / 4 + q] = factor(run.quads[q].low);
        }
        if (FUSES) if (row >= 2) UNROLLED(v, VECTORS) {
            sums[row * VECTORS + v].low = after(sums[row * VECTORS + v].low, sums[(max(row, 2) - 2) * VECTORS + v].low);
        }
        UNROLLED(t, STEP) {
            uvec4 a = uvec4(subgroupShuffle(own_row[t / 4][t % 4], row % LANES));
            UNROLLED(v, VECTORS) sums[row * VECTORS + v] = multiply_add(ADDITION, a, b[t * VECTORS + v], sums[row * VECTORS + v]);
        }
    }
}

void across_columns(Slice slice, uint top, uint left) {
    Row rows[ROW_LOADS];
    int column_starts[VECTORS];
    UNROLLED(load, ROW_LOADS) rows[load] = lhs_row(slice, top + load * LANES + gl_SubgroupInvocationID);
    UNROLLED(v, VECTORS) column_starts[v] = rhs_columns(slice, left + v * COLUMN_GAP);

    uint k = slice.k;
    do {
        uvec4 earlier[ROWS * VECTORS];
        if (VIA_FLOATS) UNROLLED(i, ROWS * VECTORS) {
            earlier[i] = sums[i].low;
            sums[i].low = uvec4(0);
        }
        uint end = VIA_FLOATS ? min(k + EXACT_TERMS, slice.k_end) : slice.k_end;
        for (; k < end; k += STEP) step_across(slice, rows, column_starts, k);
        if (VIA_FLOATS) UNROLLED(i, ROWS * VECTORS) sums[i].low = earlier[i] + uvec4(ivec4(F(sums[i].low)));
    } while (all(bvec2(VIA_FLOATS, k < slice.k_end)));
}

void down_rows(Slice slice, uint top, uint left) {
    // One trip's groups of rhs are numbered along k first, and dealt out to the lanes.
    const uint LOADS = (STEP * VECTORS + LANES - 1) / LANES;
    Row rows[ROWS];
    int column_starts[LOADS];
    UNROLLED(row, ROWS) rows[row] = lhs_row(slice, top + row * ROW_GAP);
    UNROLLED(load, LOADS) column_starts[load] = rhs_columns(slice, left + (load * LANES + gl_SubgroupInvocationID) / STEP * 4);

    for (uint k = slice.k; k < slice.k_end; k += STEP) {
        Run a[ROWS];
        UNROLLED(row, ROWS) a[row] = load_lhs(slice, rows[row], k, STEP);

        uvec4 loaded;
        UNROLLED(group, STEP * VECTORS) {
            uint v = group / STEP, t = group % STEP;
            if (group % LANES == 0) loaded = load_rhs(slice, column_starts[group / LANES], k + (group + gl_SubgroupInvocationID) % STEP);
            uvec4 b = subgroupShuffle(loaded, group % LANES);
            UNROLLED(row, ROWS) {
                sums[row * VECTORS + v] = multiply_add(OPCODE, uvec4(a[row].quads[t / 4].low[t % 4]), b, sums[row * VECTORS + v]);
            }
        }
    }
}

void main() {
    Slice slice = slice_at(gl_WorkGroupID.z);
    uint top = gl_WorkGroupID.y * ROWS * ROW_GAP + (DOWN ? gl_SubgroupInvocationID : 0);
    uint left = gl_WorkGroupID.x * VECTORS * COLUMN_GAP + (DOWN ? 0 : 4 * gl_SubgroupInvocationID);

    UNROLLED(row, ROWS) UNROLLED(v, VECTORS) sums[row * VECTORS + v] = initial_sums(slice, top + row * ROW_GAP, left + v * COLUMN_GAP);
    if (DOWN) {
        down_rows(slice, top, left);
    } else {
        across_columns(slice, top, left);
    }
    // Unrolled for every row, a long epilogue would take most of the time to compile. The sums move up instead.
    [[dont_unroll]] for (uint done = 0; done < ROWS; done += BURST) {
        UNROLLED(row, BURST) UNROLLED(v, VECTORS) {
            store_sums(slice, top + (done + row) * ROW_GAP, left + v * COLUMN_GAP, sums[row * VECTORS + v]);
        }
        if (BURST == ROWS) break;
        UNROLLED(i, (ROWS - BURST) * VECTORS) sums[i] = sums[i + BURST * VECTORS];
    }
}
