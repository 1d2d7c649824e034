// The two products of attention.comp, on cooperative matrices of FP16. A team is a subgroup, ROWS is MATRIX_M, and STEP is
// MATRIX_K. The teams stage a slice of the tile's keys or values together. Scores, weights and sums pass through `exchange`,
// since only the driver knows which lane holds which element of a matrix.
#include "matrices.glsl"

// Each weight goes in as two halves, the second holding what the first rounded off. It is for results in FP32.
layout(constant_id = 66) const bool SPLITS_WEIGHTS = false;

const uint STAGED_PITCH = (MATRIX_K > MATRIX_N ? MATRIX_K : MATRIX_N) / 2 + SKEW, QUERY_PITCH = MATRIX_K / 2 + SKEW;
const uint EXCHANGE_PITCH = TILE + SKEW;

shared uint staged[TILE * STAGED_PITCH];
shared uint staged_queries[TEAMS * ROWS * QUERY_PITCH];
shared uint exchange[TEAMS * ROWS * EXCHANGE_PITCH];
shared ivec4 shared_slots[LANES];

#define slots_of(lane) shared_slots[lane]

void share_slots() {
    if (!WINDOWED) return;  // nothing else looks at another lane's
    barrier();
    if (OWN_TEAM == 0) shared_slots[OWN_LANE] = slots;
    barrier();
}

void over_team(bool largest) {
    UNROLLED(row, ROWS) totals[row] = largest ? subgroupMax(totals[row]) : subgroupAdd(totals[row]);
}

uint exchange_row(uint row) {
    return (OWN_TEAM * ROWS + row) * EXCHANGE_PITCH;
}

vec4 own_four(uint row) {
    uint at = exchange_row(row) + 4 * OWN_LANE;
    return F(uvec4(exchange[at], exchange[at + 1], exchange[at + 2], exchange[at + 3]));
}

// Of each key of the tile, `count` elements from `first` on; zeros where there is no key.
void stage(uint source, uint first, uint count) {
    barrier();
    UNROLLED(i, 4) if (i % TEAMS == OWN_TEAM) {
        int start = head_start(source) + slots[i] * geometry.pitches[source][2];
        Run run = source == K ? load_step(K, start, first) : load_run(V, start + int(first), count);
        UNROLLED(q, count / 4) {
            uvec2 words = slots[i] < 0 ? uvec2(0) : packed_halves(run.quads[q].low);
            UNROLLED(w, 2) staged[(4 * OWN_LANE + i) * STAGED_PITCH + 2 * q + w] = words[w];
        }
    }
}

void find_products() {
    Sums products[TILE / MATRIX_N];
    UNROLLED(j, TILE / MATRIX_N) products[j] = Sums(0);
    for (uint d = 0; d < geometry.dim; d += STEP) {
        stage(K, d, STEP);
        UNROLLED(load, QUERY_LOADS) if (load * LANES + OWN_LANE < ROWS) {
            Run query = load_step(Q, query_starts[load], d);
            uint at = (OWN_TEAM * ROWS + load * LANES + OWN_LANE) * QUERY_PITCH;
            UNROLLED(q, STEP / 4) UNROLLED(w, 2) staged_queries[at + 2 * q + w] = packed_halves(query.quads[q].low)[w];
        }
        barrier();
        Left queries;
        coopMatLoad(queries, staged_queries, OWN_TEAM * ROWS * QUERY_PITCH, QUERY_PITCH, BY_ROWS);
        UNROLLED(j, TILE / MATRIX_N) {
            Right keys;
            coopMatLoad(keys, staged, j * MATRIX_N * STAGED_PITCH, STAGED_PITCH, BY_COLUMNS);
            products[j] = coopMatMulAdd(queries, keys, products[j]);
        }
    }
    UNROLLED(j, TILE / MATRIX_N) coopMatStore(products[j], exchange, exchange_row(0) + j * MATRIX_N, EXCHANGE_PITCH, BY_ROWS);
    subgroupBarrier();
    UNROLLED(row, ROWS) weights[row] = own_four(row);
    subgroupBarrier();
}

void add_values(uint tile, uint end) {
    const uint PARTS = SPLITS_WEIGHTS ? 2 : 1, DEPTH = TILE / MATRIX_K;
    // Weights are at most 1. Raised, fewer of them fall below what FP16 holds.
    const float RAISE = 16384;
    UNROLLED(row, ROWS) {
        vec4 raised = weights[row] * RAISE;
        uvec2 high = packed_halves(rounded_to_even(BITS(raised), 13) << 13);  // packing may only truncate
        uvec2 low = packed_halves(BITS(raised - vec4(unpackHalf2x16(high.x), unpackHalf2x16(high.y))));
        UNROLLED(part, PARTS) UNROLLED(w, 2) exchange[exchange_row(row) + part * TILE / 2 + 2 * OWN_LANE + w] = (part == 0 ? high : low)[w];
    }
    subgroupBarrier();
    Left factors[PARTS * DEPTH];
    UNROLLED(i, PARTS * DEPTH) coopMatLoad(factors[i], exchange, exchange_row(0) + i * MATRIX_K / 2, EXCHANGE_PITCH, BY_ROWS);

    UNROLLED(chunk, CHUNKS) {
        uint columns = min(TILE, uint(row_length) - chunk * TILE);
        for (uint column = 0; column < columns; column += MATRIX_N) {
            stage(V, chunk * TILE + column, MATRIX_N);
            barrier();
            Sums total = Sums(0);
            UNROLLED(t, DEPTH) {
                Right values;
                coopMatLoad(values, staged, t * MATRIX_K * STAGED_PITCH, STAGED_PITCH, BY_ROWS);
                UNROLLED(part, PARTS) total = coopMatMulAdd(factors[part * DEPTH + t], values, total);
            }
            coopMatStore(total, exchange, exchange_row(0) + column, EXCHANGE_PITCH, BY_ROWS);
        }
        subgroupBarrier();
        UNROLLED(row, ROWS) sums[row * VECTORS + chunk] += own_four(row) * (1 / RAISE);
    }
}
