// The two products of attention.comp, as multiply-adds. The lanes of a team hand each other their weights by shuffles on a
// CPU, where a team is a subgroup, and otherwise through shared memory.

#ifdef TEXELS
#define query_of(row, loaded) subgroupShuffle(loaded, (row) % LANES)
#define weights_of(row, lane) subgroupShuffle(weights[row], lane)
#define slots_of(lane) subgroupShuffle(slots, lane)
void share_weights() {}
void share_slots() {}

// Each of `totals` becomes the largest, or the sum, of what the team's lanes hold there.
void over_team(bool largest) {
    // Mesa 22 unrolls only a loop that counts by ones.
    UNROLLED(row, ROWS) UNROLLED(level, 4) if (1 << level < LANES) {
        float other = subgroupShuffle(totals[row], OWN_LANE ^ 1 << level);
        totals[row] = largest ? max(totals[row], other) : totals[row] + other;
    }
}
#else
shared vec4 shared_weights[TEAMS * ROWS * LANES];
shared float shared_totals[TEAMS * ROWS * LANES];
shared ivec4 shared_slots[LANES];

#define SHARED_AT(row, lane) ((gl_LocalInvocationID.y * ROWS + (row)) * LANES + (lane))
#define query_of(row, loaded) (loaded)
#define weights_of(row, lane) shared_weights[SHARED_AT(row, lane)]
#define slots_of(lane) shared_slots[lane]

// This and over_team take turns, so the barrier of each also ends the reads of the other.
void share_weights() {
    UNROLLED(row, ROWS) weights_of(row, OWN_LANE) = weights[row];
    barrier();
}

void share_slots() {
    barrier();
    if (gl_LocalInvocationID.y == 0) shared_slots[OWN_LANE] = slots;
    barrier();
}

void over_team(bool largest) {
    UNROLLED(row, ROWS) shared_totals[SHARED_AT(row, OWN_LANE)] = totals[row];
    barrier();
    UNROLLED(row, ROWS) {
        totals[row] = shared_totals[SHARED_AT(row, 0)];
        UNROLLED(lane, LANES - 1) {
            float other = shared_totals[SHARED_AT(row, lane + 1)];
            totals[row] = largest ? max(totals[row], other) : totals[row] + other;
        }
    }
}
#endif

void find_products() {
    ivec4 key_starts = head_start(K) + slots * geometry.pitches[K][2];
    UNROLLED(row, ROWS) weights[row] = vec4(0);
    for (uint d = 0; d < geometry.dim; d += STEP) {
        vec4 keys[STEP];
        UNROLLED(i, 4) {
            Run key = load_step(K, key_starts[i], d);
            UNROLLED(t, STEP) keys[t][i] = F(key.quads[t / 4].low[t % 4]);
        }
        Run query;
        UNROLLED(row, ROWS) {
            if (row % QUERY_SHARERS == 0) query = load_step(Q, query_starts[row / QUERY_SHARERS], d);
            if (FUSES) if (row >= 2) weights[row] = F(after(BITS(weights[row]), BITS(weights[max(row, 2) - 2])));
            UNROLLED(t, STEP) weights[row] = fma(vec4(F(query_of(row, query.quads[t / 4].low[t % 4]))), keys[t], weights[row]);
        }
    }
}

void add_values(uint tile, uint end) {
    share_weights();
    uint lanes = min(LANES, ceil_div(end - tile, 4));
    for (uint lane = 0; lane < lanes; lane++) {
        ivec4 places = PAGED ? slots_of(lane) : numbered_from(tile + 4 * lane, end);
        vec4 values[4 * VECTORS];
        UNROLLED(i, 4) UNROLLED(chunk, CHUNKS) {
            Run run = load_run(V, head_start(V) + places[i] * geometry.pitches[V][2] + own_column(chunk), RUN);
            // What lies where there is no key may be NaN, which a weight of zero would not stop.
            UNROLLED(q, QUADS) values[i * VECTORS + chunk * QUADS + q] = mix(F(run.quads[q].low), vec4(0), bvec4(places[i] < 0));
        }
        UNROLLED(row, ROWS) {
            vec4 weight = weights_of(row, lane);
            UNROLLED(v, VECTORS) {
                uint at = row * VECTORS + v;
                if (FUSES) if (at >= 2) sums[at] = F(after(BITS(sums[at]), BITS(sums[max(at, 2) - 2])));
                UNROLLED(i, 4) sums[at] = fma(vec4(weight[i]), values[i * VECTORS + v], sums[at]);
            }
        }
    }
}
