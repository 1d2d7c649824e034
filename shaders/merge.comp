// Joins the results of attention over shards of the keys. An item is one run of one row.
//
// A shard's weight is its total times the exponential of its largest score. A log-sum-exp is such a score with a total of 1.
#version 460
#include "include/common.glsl"
#include "include/float_modes.glsl"

struct Geometry {
    uint items, trips;
    Divisor runs;  // in a row
    uint shards;
    int shard_strides[2];  // of the parts and of the statistics
    float empty;           // fills a row that has no keys
};

#include "include/tensors.glsl"
#include "include/items.glsl"

layout(constant_id = 50) const bool HAS_TOTALS = false;  // each follows its score
layout(constant_id = 51) const bool GIVES_LSE = false;   // in place of the joined parts

const uint PARTS = 0, STATISTICS = 1;

void work(uint item) {
    int position = int(take_digit(item, geometry.runs) * RUN);
    int part = row_start(PARTS, item) + position, statistic = row_start(STATISTICS, item);
    float largest = F(SIGN | INFINITE - 1), total = 0;
    vec4 sums = vec4(0);
    for (uint shard = 0; shard < geometry.shards; shard++) {
        float score = F(load_element(STATISTICS, statistic).low.x), raised = max(largest, score);
        precise vec2 below = vec2(largest, score) - raised;
        float kept = below.x == 0 ? 1 : exp(below.x);  // exp(0) may be 3 ULP off, which would compound over the shards
        float weight = exp(below.y) * (HAS_TOTALS ? F(load_element(STATISTICS, statistic + 1).low.x) : 1);
        vec4 values = F(load_run(PARTS, part, 4).quads[0].low);
        sums = sums * kept + (weight == 0 ? vec4(0) : weight * values);
        total = total * kept + weight;
        largest = raised;
        part += geometry.shard_strides[0];
        statistic += geometry.shard_strides[1];
    }
    vec4 result = GIVES_LSE ? vec4(largest + log(total)) : sums / total;
    store(row_start(TARGET, item), position, run_of(quad(total == 0 ? vec4(geometry.empty) : result)));
}
