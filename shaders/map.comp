// Elementwise operators, with broadcasting and any strides: an item is one run of one row, put through a micro-program.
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
    finish(true, item, aligned_position(row_start(TARGET, item), number), run_of(quad(uvec4(0))));
}
