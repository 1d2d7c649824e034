// A micro-program that uses totals of its own values along each row: softmax, LayerNorm, RMSNorm and the like.
//
// ROW_THREADS neighbouring invocations take turns along each row. They go over the row once for each total,
// then once more to store the results. Each time the compiler keeps only the steps that are needed.
#version 460
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint rows;
    uint neutrals[3];
};

#include "include/tensors.glsl"
#include "include/program.glsl"

// The defaults are the largest that lowering picks, because some translators to Metal size shared arrays by default.
layout(constant_id = 50) const uint WIDTH = 128;
layout(constant_id = 51) const uint ROW_THREADS = 128;  // a power of two
layout(local_size_x_id = 50) in;

// For each total, from the low byte up: the register whose values it combines, and the opcode that does so.
layout(constant_id = 52) const uint TOTALS = 1;
layout(constant_id = 53) const uint TOTAL_0 = 0;
layout(constant_id = 54) const uint TOTAL_1 = 0;
layout(constant_id = 55) const uint TOTAL_2 = 0;

shared uint partial_totals[WIDTH];

// The threads of a row that are in one subgroup reach each other by shuffles.
#ifdef SUBGROUPS
layout(constant_id = 56) const uint SUBGROUP = 32;
#define OWN_INDEX (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#else
#define OWN_INDEX gl_LocalInvocationIndex
#endif

uint from_partner(uint bits, uint gap) {
#ifdef SUBGROUPS
    if (gap < SUBGROUP) return subgroupShuffleXor(bits, gap);
#endif
    partial_totals[OWN_INDEX] = bits;
    barrier();
    bits = partial_totals[OWN_INDEX ^ gap];
    barrier();
    return bits;
}

Quad across_row_threads(uint opcode, Quad total) {
    [[unroll]] for (uint gap = 1; gap < ROW_THREADS; gap *= 2) {
        // Both of a pair combine in the same order, so that they get the same bits.
        uvec2 pair = uvec2(total.low.x, from_partner(total.low.x, gap));
        pair = (OWN_INDEX & gap) == 0 ? pair : pair.yx;
        total = combine(opcode, quad(pair.xxxx), quad(pair.yyyy));
    }
    return total;
}

const int TURN = int(ROW_THREADS * RUN);

void find_total(uint number, uint word, uint row, int first) {
    uint opcode = word >> 8;
    Quad neutral = quad(uvec4(geometry.neutrals[number])), total = neutral;
    for (int position = first; position < row_length; position += TURN) {
        Run terms = evaluated(row, position, run_of(neutral), word & 0xFF);
        UNROLLED(q, QUADS) {
            bvec4 inside = EDGES ? lessThan(position + int(q * 4) + LANE, ivec4(row_length)) : bvec4(true);
            total = combine(opcode, total, choose(inside, terms.quads[q], neutral));
        }
    }
    totals[number] = quad(across_row_threads(opcode, combine_lanes(opcode, total)).low.xxxx);
    if (USES(OP_MEAN)) means[number] = divide(F(totals[number].low), vec4(row_length));
    if (USES(OP_RECIPROCAL_TOTAL)) reciprocal_totals[number] = divide(vec4(1), F(totals[number].low));
}

void main() {
    // Spare invocations repeat the last row, since all must reach the barriers.
    uint wanted = (gl_WorkGroupID.x * WIDTH + OWN_INDEX) / ROW_THREADS, row = min(wanted, geometry.rows - 1);
    int first = int(OWN_INDEX % ROW_THREADS * RUN);
    // Not a loop, since Mesa 22 does not unroll one that holds another.
    find_total(0, TOTAL_0, row, first);
    if (TOTALS > 1) find_total(1, TOTAL_1, row, first);
    if (TOTALS > 2) find_total(2, TOTAL_2, row, first);
    for (int position = first; position < row_length; position += TURN) finish(wanted == row, row, position, run_of(quad(uvec4(0))));
}
