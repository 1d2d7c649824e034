// One pass of a reduction: each result combines a slice of the terms. Lowering adds passes until one slice is left.
//
// The reduced axis is not among the RANK axes, but the slices are: they are the last axis of the rows.
//   Across rows (SPAN is 0), an item is a run of results, and each term is a run that lies `term_stride` after the last.
//   Along a row, an item is one result. It reads runs of SPAN terms, and takes turns with the other slices of its block,
//   so that a GPU's loads coalesce.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint items, trips;
    Divisor runs, slices, block;  // runs in a row, slices in the dispatch, slices in a block
    uint terms, depth;            // in the dispatch; loads in a slice
    int term_stride;
    uint first_term;              // the number of the dispatch's first term
    uint neutral[2];
};

#include "include/tensors.glsl"
#include "include/program.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const uint OPCODE = OP_FLOAT_ADD;
layout(constant_id = 51) const uint SPAN = 0;
layout(constant_id = 52) const bool RAGGED = true;  // the last run along a row is not whole
// If not 0, this is the first pass of an ARGMAX, and the opcode whose order the terms follow.
layout(constant_id = 53) const uint RANKED_BY = 0;

const uint SOURCE = 0;

// For ARGMAX: a 64-bit integer that is largest for the first of the largest terms.
Quad ranked(Quad term, ivec4 number) {
    if (RANKED_BY == 0) return term;
    uvec4 key = term.low;
    if (RANKED_BY != OP_INT_MAX) {
        uvec4 negative = uvec4(ivec4(key) >> 31);
        key = (key & ~SIGN ^ negative) - negative;
        key = mix(key, uvec4(RANKED_BY == OP_FLOAT_MAX ? ~SIGN : SIGN), is_nan(term.low));
    }
    return Quad(~(uvec4(number) + geometry.first_term), key);
}

// Terms come in order, so for ARGMAX a later one wins only if it is larger.
Quad with_term(Quad total, Quad term) {
    return RANKED_BY == 0 ? combine(OPCODE, total, term) : choose(greaterThan(ivec4(term.high), ivec4(total.high)), term, total);
}

Quad neutral() {
    return Quad(uvec4(geometry.neutral[0]), uvec4(geometry.neutral[1]));
}

Run across_rows(int start, uint slice, int position) {
    Run totals = run_of(neutral());
    int first = int(slice * geometry.depth), end = min(first + int(geometry.depth), int(geometry.terms));
    for (int term = first; term < end; term++) {
        Run run = load_from_row(SOURCE, start + term * geometry.term_stride, position);
        UNROLLED(q, QUADS) totals.quads[q] = with_term(totals.quads[q], ranked(run.quads[q], ivec4(term)));
    }
    return totals;
}

Run along_row(int start, uint slice) {
    uint turn = take_digit(slice, geometry.block), block_terms = geometry.block.value * geometry.depth * SPAN;
    int end = int(min((slice + 1) * block_terms, geometry.terms));
    Quad total = neutral();
    for (int term = int(slice * block_terms + turn * SPAN); term < end; term += int(geometry.block.value * SPAN)) {
        Run run = load_run(SOURCE, start + term, SPAN);
        UNROLLED(q, SPAN / 4) {
            ivec4 numbers = term + int(q * 4) + LANE;
            Quad terms = ranked(run.quads[q], numbers);
            total = with_term(total, RAGGED ? choose(lessThan(numbers, ivec4(end)), terms, neutral()) : terms);
        }
    }
    return run_of(combine_lanes(OPCODE, total));
}

void work(uint item) {
    int position = int(take_digit(item, geometry.runs) * RUN);
    uint row = item, slice = take_digit(item, geometry.slices);
    int start = row_start(SOURCE, row);
    finish(true, row, position, SPAN == 0 ? across_rows(start, slice, position) : along_row(start, slice));
}
