// Elementwise operators, with broadcasting and any strides: an item is one run of one row, put through a micro-program.
// The kernel's own value is each element's position in its row.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint items, trips;
    Divisor runs;  // in a row
};

#include "include/tensors.glsl"
#include "include/program.glsl"
#include "include/items.glsl"

void work(uint item) {
    uint number = ROW_RANK > 0 ? take_digit(item, geometry.runs) : item;
    int position = aligned_position(row_start(TARGET, item), number);
    Run positions;
    UNROLLED(q, 4) positions.quads[q] = quad(position + int(q * 4) + LANE);
    finish(true, item, position, positions);
}
