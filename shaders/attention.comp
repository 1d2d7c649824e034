// Attention with online softmax, over keys that lie in order or in the blocks of a paged cache.
//
// The rows of one key head are its queries, counted by token and then by the member of its group of heads. A team of LANES
// invocations takes ROWS of them through one shard of the keys, a tile at a time. For the scores, each lane has four
// keys of the tile. For the sums, each lane has some columns of the values.
// Workgroups: x along rows, y along shards, z along batch and key heads.
#version 460
#ifdef TEXELS
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#ifdef MATRICES
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint rows, dim;
    Divisor members, heads;
    // For each source, the target and the statistics: along batch, key head, token or key, member, and shard.
    int pitches[7][5];
    int statistics_offset;
    float scale, empty;  // `empty` fills a row that has no keys
    uint keys, depth;    // in the dispatch, and in a shard; for a paged cache, `keys` is the most that a table can name
    int diagonal;        // a token sees the keys up to its own number plus this
    uint first_shard, shards;  // of a paged cache, whose contexts are dealt out evenly
    Divisor block;
    uint blocks, first_covered, covered;  // in the cache; the slots of it that this dispatch binds
    uint faults[2];  // where to report a bad length, and a bad entry
    uint zero;   // but not to the compiler
};

#include "include/tensors.glsl"

// The defaults are the largest that lowering picks, because some translators to Metal size shared arrays by default.
layout(constant_id = 50) const uint LANES = 32;
layout(constant_id = 51) const uint TEAMS = 4;
layout(constant_id = 52) const uint ROWS = 8;
layout(constant_id = 53) const uint CHUNKS = 1;  // runs of a value that a lane has
layout(constant_id = 54) const uint STEP = 8;    // elements of a key per trip
layout(constant_id = 55) const bool RAGGED = true;  // the head size is not a multiple of that
layout(constant_id = 56) const bool CAUSAL = false;
layout(constant_id = 57) const bool PAGED = false;
layout(constant_id = 58) const bool WHOLE_QUADS = false;  // a lane's keys are in one block
layout(constant_id = 59) const bool WINDOWED = false;     // the dispatch binds only a part of the cache
layout(constant_id = 60) const uint SCORE_TYPE = TYPE_FLOAT32;  // that scores are rounded to
layout(constant_id = 61) const uint STATISTICS = 0;  // a row: none, its log-sum-exp, or its largest score and its total
layout(constant_id = 62) const uint BURST = 1;       // the rows that one trip of the epilogue finishes
layout(constant_id = 63) const bool FUSES = false;   // a CPU driver with a fused multiply-add
// 0 if there is none. Otherwise bit 0 is set, bit 1 if it varies along the keys, and bit 2 if it varies along the rows.
layout(constant_id = 64) const uint BIAS_AXES = 0;
layout(constant_id = 65) const uint MASK_AXES = 0;
layout(local_size_x_id = 50, local_size_y_id = 51) in;

layout(binding = 10) buffer Statistics { float statistics[]; };
#define STATUS_BINDING 11
#include "include/status.glsl"

const uint Q = 0, K = 1, V = 2, BIAS = 3, MASK = 4, TABLE = 3, LENGTHS = 4, RESULTS = 5, ROW_STATISTICS = 6;
const uint TILE = 4 * LANES, VECTORS = CHUNKS * QUADS;
#define MINUS_INFINITY F(SIGN | INFINITE)

vec4 weights[ROWS];  // scores at first
float totals[ROWS];  // see over_team
vec4 sums[ROWS * VECTORS];
ivec4 slots;  // where the lane's keys lie; -1 for one that is absent

#if defined(TEXELS) || defined(MATRICES)
#define OWN_LANE gl_SubgroupInvocationID
#define QUERY_SHARERS LANES  // each lane loads a different query
#else
#define OWN_LANE gl_LocalInvocationID.x
#define QUERY_SHARERS 1u
#endif
#ifdef MATRICES
#define OWN_TEAM gl_SubgroupID
#else
#define OWN_TEAM gl_LocalInvocationID.y
#endif

const uint QUERY_LOADS = (ROWS + QUERY_SHARERS - 1) / QUERY_SHARERS;
int query_starts[QUERY_LOADS];
uint batch, head, top;

// Spare rows repeat the last.
uint token_of(uint row) {
    return quotient(min(row, geometry.rows - 1), geometry.members);
}

int head_start(uint tensor) {
    int offset = tensor == ROW_STATISTICS ? geometry.statistics_offset : offsets[tensor == RESULTS ? TARGET : tensor];
    return offset + int(batch) * geometry.pitches[tensor][0] + int(head) * geometry.pitches[tensor][1];
}

int start_of(uint tensor, uint row) {
    uint token = min(row, geometry.rows - 1), member = take_digit(token, geometry.members);
    return head_start(tensor) + int(token) * geometry.pitches[tensor][2] + int(member) * geometry.pitches[tensor][3];
}

ivec4 numbered_from(uint key, uint end) {
    return mix(ivec4(-1), int(key) + LANE, lessThan(int(key) + LANE, ivec4(end)));
}

// Entries past the context may hold anything, so they are never looked at.
ivec4 cached_slots(uint key, uint end) {
    ivec4 found;
    uint entry;
    UNROLLED(i, 4) {
        uint column = key + i, within = take_digit(column, geometry.block);
        if (i == 0 || !WHOLE_QUADS) {
            entry = load_element(TABLE, head_start(TABLE) + int(column)).low.x;
            if (all(bvec2(key + i < end, entry >= geometry.blocks))) report(geometry.faults[1], quad(uvec4(entry)));
        }
        uint slot = entry * geometry.block.value + within - geometry.first_covered;
        found[i] = all(bvec3(key + i < end, entry < geometry.blocks, slot < geometry.covered)) ? int(slot) : -1;
    }
    return found;
}

Run load_step(uint source, int start, uint d) {
    Run run = load_run(source, start + int(d), STEP);
    if (RAGGED) UNROLLED(q, STEP / 4) {
        run.quads[q].low = mix(uvec4(0), run.quads[q].low, lessThan(d + q * 4 + uvec4(LANE), uvec4(geometry.dim)));
    }
    return run;
}

int own_column(uint chunk) {
    return int((chunk * LANES + OWN_LANE) * RUN);
}

// Each gives find_products, add_values and over_team; and share_slots, after which slots_of gives any lane's.
#ifdef MATRICES
#include "include/attention_matrices.glsl"
#else
#include "include/attention_lanes.glsl"
#endif

// Of the bias or the mask, for the lane's keys.
uvec4 load_for_keys(uint source, uint axes, uint row, uint key) {
    int start = (axes & 4) != 0 ? start_of(source, top + row) : head_start(source);
    return (axes & 2) != 0 ? load_run(source, start + int(key), 4).quads[0].low : load_element(source, start).low;
}

void find_scores(uint key) {
    find_products();
    UNROLLED(row, ROWS) {
        precise vec4 scores = weights[row] * geometry.scale;
        if (BIAS_AXES != 0) scores += F(load_for_keys(BIAS, BIAS_AXES, row, key));
        scores = F(decode(SCORE_TYPE, encode(SCORE_TYPE, BITS(scores))));
        if (MASK_AXES != 0) scores = mix(vec4(MINUS_INFINITY), scores, bvec4(load_for_keys(MASK, MASK_AXES, row, key)));
        if (CAUSAL) scores = mix(scores, vec4(MINUS_INFINITY), greaterThan(int(key) + LANE, ivec4(int(token_of(top + row)) + geometry.diagonal)));
        weights[row] = mix(scores, vec4(MINUS_INFINITY), lessThan(slots, ivec4(0)));
    }
}

// The largest score so far, which is finite even where all are masked; and the lane's share of the weights so far.
float largest[ROWS], shares[ROWS];

void find_weights() {
    UNROLLED(row, ROWS) totals[row] = max(max(max(weights[row].x, weights[row].y), max(weights[row].z, weights[row].w)), largest[row]);
    over_team(true);
    UNROLLED(row, ROWS) {
        precise float drop = largest[row] - totals[row];
        precise vec4 below = weights[row] - totals[row];
        float kept = drop == 0 ? 1 : exp(drop);  // exp(0) may be 3 ULP off, which would compound over the tiles
        largest[row] = totals[row];
        weights[row] = exp(below);
        shares[row] = shares[row] * kept + (weights[row].x + weights[row].y + (weights[row].z + weights[row].w));
        UNROLLED(v, VECTORS) sums[row * VECTORS + v] *= kept;
    }
}

void store_row(uint row, uint held) {
    int shard = int(gl_WorkGroupID.y), start = start_of(RESULTS, row) + shard * geometry.pitches[RESULTS][4];
    float total = totals[held];
    UNROLLED(chunk, CHUNKS) {
        Run run;
        UNROLLED(q, QUADS) run.quads[q] = quad(total == 0 ? vec4(geometry.empty) : sums[held * VECTORS + chunk * QUADS + q] * (1 / total));
        if (all(bvec2(row < geometry.rows, own_column(chunk) < row_length))) store(start, own_column(chunk), run);
    }
    if (STATISTICS != 0) if (all(bvec2(row < geometry.rows, OWN_LANE == 0))) {
        int at = start_of(ROW_STATISTICS, row) + shard * geometry.pitches[ROW_STATISTICS][4];
        statistics[at] = STATISTICS == 2 ? largest[held] : total == 0 ? MINUS_INFINITY : largest[held] + log(total);
        if (STATISTICS == 2) statistics[at + 1] = total;
    }
}

// The first key of the workgroup's shard, and the end of those that it can see.
uvec2 own_keys() {
    uint keys = geometry.keys, depth = geometry.depth;
    if (PAGED) {
        keys = load_element(LENGTHS, head_start(LENGTHS)).low.x;
        if (keys > geometry.keys) {
            report(geometry.faults[0], quad(uvec4(keys)));
            keys = 0;
        }
        depth = ceil_div(ceil_div(keys, TILE), geometry.shards) * TILE;
    }
    int last_seen = int(token_of((gl_WorkGroupID.x + 1) * TEAMS * ROWS - 1)) + geometry.diagonal;
    uint first = (geometry.first_shard + gl_WorkGroupID.y) * depth;
    return uvec2(first, min(first + depth, CAUSAL ? min(keys, uint(max(last_seen + 1, 0))) : keys));
}

void main() {
    batch = gl_WorkGroupID.z;
    head = take_digit(batch, geometry.heads);
    top = (gl_WorkGroupID.x * TEAMS + OWN_TEAM) * ROWS;
    UNROLLED(load, QUERY_LOADS) query_starts[load] = start_of(Q, top + load * QUERY_SHARERS + OWN_LANE % QUERY_SHARERS);
    UNROLLED(row, ROWS) {
        largest[row] = F(SIGN | INFINITE - 1);
        shares[row] = 0;
        UNROLLED(v, VECTORS) sums[row * VECTORS + v] = vec4(0);
    }

    uvec2 keys = own_keys();
    for (uint tile = keys.x; tile < keys.y; tile += TILE) {
        uint key = tile + 4 * OWN_LANE;
        slots = PAGED ? cached_slots(key, keys.y) : numbered_from(key, keys.y);
        if (PAGED) share_slots();
        if (WINDOWED) {
            ivec4 highest = ivec4(-1);
            UNROLLED(lane, LANES) highest = max(highest, slots_of(lane));
            if (all(lessThan(highest, ivec4(0)))) continue;
        }
        find_scores(key);
        find_weights();
        add_values(tile, keys.y);
    }

    UNROLLED(row, ROWS) totals[row] = shares[row];
    over_team(false);
    // Unrolled for every row, the stores would take most of the time to compile. The rows move up instead.
    [[dont_unroll]] for (uint done = 0; done < ROWS; done += BURST) {
        UNROLLED(row, BURST) store_row(top + done + row, row);
        if (BURST == ROWS) break;
        UNROLLED(row, ROWS - BURST) {
            totals[row] = totals[row + BURST];
            largest[row] = largest[row + BURST];
            UNROLLED(v, VECTORS) sums[row * VECTORS + v] = sums[(row + BURST) * VECTORS + v];
        }
    }
}
