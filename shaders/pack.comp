// Lays a MATMUL operand out for aligned, streaming loads:
// source[batch, ROWS, COLUMNS] becomes target[batch, panels, PACKED_ROWS, PANEL], filled up with zeros.
//
// An invocation moves four columns of one row. Workgroups: x along the box's rows laid end to end, y along the batch.
// Each binding is a window onto its tensor that starts at element `*_base`.
#version 460
#include "include/common.glsl"
#include "include/vectors.glsl"

layout(constant_id = 0) const uint ROWS = 1;
layout(constant_id = 1) const uint COLUMNS = 1;
layout(constant_id = 2) const uint PACKED_ROWS = 1;
layout(constant_id = 3) const uint PANEL = 4;
layout(constant_id = 4) const uint QUADS = 1;  // vectors across the box
layout(constant_id = 5) const uint WIDTH = 64;
layout(local_size_x_id = 5) in;

layout(push_constant) uniform Box { uint first_matrix, first_row, first_quad, end_row, source_base, target_base; };
OPERAND(0, source);
layout(binding = 1) writeonly buffer Target { vec4 target[]; };

void main() {
    uint matrix = first_matrix + gl_WorkGroupID.y;
    uint row = first_row + gl_GlobalInvocationID.x / QUADS;
    uint column = (first_quad + gl_GlobalInvocationID.x % QUADS) * 4;
    if (row >= end_row) return;

    uint start = (matrix * ROWS + min(row, ROWS - 1)) * COLUMNS + min(column, (COLUMNS - 1) & ~3u) - source_base;
    bvec4 inside = lessThan(column + uvec4(0, 1, 2, 3), uvec4(row < ROWS ? COLUMNS : 0));
    uint panel = matrix * ceil_div(COLUMNS, PANEL) + column / PANEL;
    target[((panel * PACKED_ROWS + row) * PANEL + column % PANEL - target_base) / 4] =
        mix(vec4(0), LOAD(source, COLUMNS % 4 == 0, start, 0), inside);
}
