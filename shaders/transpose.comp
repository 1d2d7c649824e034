// Copies between layouts that are contiguous along different axes, with whole runs on both sides.
//
// The target is contiguous along its rows, and the source along "lines", which are not among the RANK axes. An item is a
// block of RUN lines by RUN positions, transposed in registers. Blocks are numbered tile by tile, so that neighbouring
// invocations share cache lines on both sides.
#version 460
#include "include/common.glsl"

struct Geometry {
    uint items, trips;
    Divisor tile_down, tile_across, tiles_down, tiles_across;  // blocks in a tile, and tiles in a row
    int lines, line_stride;                                   // of the target
};

#include "include/tensors.glsl"
#include "include/items.glsl"

const uint SOURCE = 0;

void work(uint item) {
    uint down = take_digit(item, geometry.tile_down), across = take_digit(item, geometry.tile_across);
    int position = int((take_digit(item, geometry.tiles_across) * geometry.tile_across.value + across) * RUN);
    int line = int((take_digit(item, geometry.tiles_down) * geometry.tile_down.value + down) * RUN);
    if (position >= row_length || line >= geometry.lines) return;

    int source_start = row_start(SOURCE, item) + line, target_start = row_start(TARGET, item);
    Run columns[RUN];
    UNROLLED(i, RUN) columns[i] = load_run(SOURCE, source_start + (position + int(i)) * strides[SOURCE][RANK - 1], RUN);
    UNROLLED(j, RUN) {
        Run run;
        UNROLLED(i, RUN) run.quads[i / 4].low[i % 4] = columns[i].quads[j / 4].low[j % 4];
        if (line + int(j) < geometry.lines) store(target_start + (line + int(j)) * geometry.line_stride, position, run);
    }
}
