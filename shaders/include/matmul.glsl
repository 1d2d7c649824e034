// The operands of result[BATCH, M, N] = lhs[BATCH, M, K] * rhs[BATCH, K, N], as every MATMUL kernel sees them.
//
// A dispatch covers one box of (batch, row, column, k), in the coordinates of the whole product. Each binding is a
// window onto its tensor that starts at element `*_base`. A load may reach up to 64 bytes past the box, into the
// padding that ends every tensor, but what it finds there never reaches a stored result.
#include "vectors.glsl"

layout(constant_id = 0) const uint BATCH = 1;
layout(constant_id = 1) const uint M = 1;
layout(constant_id = 2) const uint N = 1;
layout(constant_id = 3) const uint K = 1;
// k is cut into slices of this depth, each summed on its own into result[slice, BATCH, M, N].
layout(constant_id = 4) const uint SLICE = 1;
// If not 0, rhs is packed as [BATCH, ceil(N / PANEL), K, PANEL].
layout(constant_id = 5) const uint PANEL = 0;
// Some run of k does not start or end on a step of the kernel's loop.
layout(constant_id = 6) const bool RAGGED = true;
// The box starts inside a slice, so its sums go on from what `result` holds.
layout(constant_id = 7) const bool RESUME = false;
// K and both ends of the box are multiples of 4, so runs along k are whole vectors.
layout(constant_id = 8) const bool LHS_ALIGNED = false;

struct Point {
    uint batch, row, column, k;
};

layout(push_constant) uniform Box {
    Point first, end;
    uint lhs_base, rhs_base, result_base;
};

OPERAND(0, lhs);
OPERAND(1, rhs);
layout(binding = 2) buffer ResultScalars { float result[]; };
layout(binding = 2) buffer ResultVectors { vec4 result4[]; };

const bool RHS_ALIGNED = PANEL != 0 || N % 4 == 0;
const uint RHS_PITCH = PANEL != 0 ? PANEL : N;

// One slice of one matrix of the batch, cut to the box.
struct Slice {
    uint batch, k, k_end, result_matrix;
};

uint slices_in_box() {
    return SLICE >= K ? 1 : ceil_div(end.k - first.k, SLICE);
}

// `index` counts the slices of the box, matrix by matrix.
Slice slice_at(uint index) {
    uint batch = first.batch + index / slices_in_box();
    uint slice = SLICE >= K ? 0 : first.k / SLICE + index % slices_in_box();
    return Slice(batch, max(first.k, slice * SLICE), min(end.k, (slice + 1) * SLICE), slice * BATCH + batch);
}

// Where a row of lhs starts. Rows past the box repeat its last one.
uint lhs_row(Slice slice, uint row) {
    return (slice.batch * M + min(row, end.row - 1)) * K - lhs_base;
}

// Where four columns of rhs start. Columns past the box repeat its last four.
uint rhs_columns(Slice slice, uint column) {
    column = min(column, (end.column - 1) & ~3u);
    if (PANEL == 0) return slice.batch * K * N + column - rhs_base;
    return (slice.batch * ceil_div(N, RHS_PITCH) + column / RHS_PITCH) * K * PANEL + column % RHS_PITCH - rhs_base;
}

vec4 zero_past_end(Slice slice, vec4 along_k, uint k) {
    return RAGGED ? mix(vec4(0), along_k, lessThan(k + uvec4(0, 1, 2, 3), uvec4(slice.k_end))) : along_k;
}

// Four elements of a row, from k + ahead on; zero past the slice. `ahead` is at most 8.
vec4 load_lhs(Slice slice, uint row_start, uint k, uint ahead) {
    uint start = row_start + (RAGGED ? min(k, slice.k_end) : k);
    return zero_past_end(slice, LOAD(lhs, LHS_ALIGNED, start, ahead), k + ahead);
}

// Four columns at one k; zero past the slice.
vec4 load_rhs(Slice slice, uint columns_start, uint k) {
    uint start = columns_start + (RAGGED ? min(k, slice.k_end - 1) : k) * RHS_PITCH;
    return mix(vec4(0), LOAD(rhs, RHS_ALIGNED, start, 0), bvec4(!RAGGED || k < slice.k_end));
}

uint result_index(Slice slice, uint row, uint column) {
    return (slice.result_matrix * M + row) * N + column - result_base;
}

vec4 initial_sums(Slice slice, uint row, uint column) {
    vec4 sums = vec4(0);
    if (RESUME) {
        UNROLLED(i, 4) sums[i] = result[result_index(slice, min(row, end.row - 1), min(column + i, end.column - 1))];
    }
    return sums;
}

void store(Slice slice, uint row, uint column, vec4 sums) {
    uint index = result_index(slice, row, column);
    if (N % 4 == 0) {
        if (row < end.row && column < end.column) result4[index / 4] = sums;
    } else {
        UNROLLED(i, 4) if (i < N && row < end.row && column + i < end.column) result[index + i] = sums[i];
    }
}
