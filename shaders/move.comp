// Moves elements without looking at them: copies between any strides, PAD, GATHER and SCATTER.
//
// An item is one run of one row. With indices, each row has one, which displaces the row in the source or in the target.
#version 460
#include "include/common.glsl"

struct Geometry {
    uint items, trips;
    Divisor runs;  // in a row
    // Along each axis, the source covers `inside` positions from `before` on. The rest is `fill`.
    uint before[8], inside[8], fill[2];
    // An index must be below `limit`. This dispatch covers `covered` of them, from `first_covered` on.
    uint limit, first_covered, covered;
    uint wrap;  // is added to a negative index
    int index_stride;
    uint fault;  // where in `status` to report a bad index
};

#include "include/tensors.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const bool PADDED = false;
layout(constant_id = 51) const bool GATHERS = false;
layout(constant_id = 52) const bool SCATTERS = false;

#define STATUS_BINDING 10
#include "include/status.glsl"

const uint SOURCE = 0, INDICES = 1;

// Whether the source covers the place that `index` names, counting through the axes from `first` up to `end`.
bool is_inside(uint index, uint first, uint end) {
    bool inside = true;
    UNROLLED(i, RANK) {
        uint axis = RANK - 1 - i;
        if (axis >= first && axis < end) {
            uint coordinate = axis == first ? index : take_digit(index, sizes[axis]);
            inside = all(bvec2(inside, coordinate - geometry.before[axis] < geometry.inside[axis]));
        }
    }
    return inside;
}

void work(uint item) {
    uint number = ROW_RANK > 0 ? take_digit(item, geometry.runs) : item, row = item;
    int source_start = row_start(SOURCE, row), target_start = row_start(TARGET, row);

    if (GATHERS || SCATTERS) {
        Quad given = load_element(INDICES, row_start(INDICES, row));
        uint index = given.low.x + (given.high.x & geometry.wrap);
        if (given.high.x != quad(given.low).high.x) index = ~0u;
        if (index >= geometry.limit) report(geometry.fault, given);
        if (index - geometry.first_covered >= geometry.covered) return;
        int moved = int(index - geometry.first_covered) * geometry.index_stride;
        source_start += GATHERS ? moved : 0;
        target_start += SCATTERS ? moved : 0;
    }

    int position = aligned_position(target_start, number);
    Run run = load_from_row(SOURCE, source_start, position);
    if (PADDED) {
        bvec4 row_inside = bvec4(is_inside(row, 0, ROW_RANK));
        Quad fill = Quad(uvec4(geometry.fill[0]), uvec4(geometry.fill[1]));
        UNROLLED(q, QUADS) {
            bvec4 inside;
            UNROLLED(i, 4) inside[i] = is_inside(uint(position + int(q * 4 + i)), ROW_RANK, RANK);
            run.quads[q] = choose(row_inside, choose(inside, run.quads[q], fill), fill);
        }
    }
    store(target_start, position, run);
}
