// How kernels reach their tensors: up to eight sources and one target, of any element type, strides and alignment.
//
// A kernel declares `struct Geometry`, its own parameters, before it includes this file.
//
// The tensors of a dispatch share RANK axes. The first ROW_RANK number the rows, and the rest the positions in a row.
// Work goes in runs of neighbouring positions. Each binding is a window onto its tensor, and indices count elements from
// the window's start. Loads are clamped to the window, so any index is safe; what lies outside a tensor is garbage.
#include "types.glsl"

const uint MAX_RANK = 8;
const uint MAX_SOURCES = 8;
const uint MAX_IMMEDIATES = 24;
const uint TARGET = MAX_SOURCES;  // its place in the tables below

// How the elements of a run lie in a source.
const uint ACCESS_FORWARD = 0;
const uint ACCESS_BACKWARD = 1;
const uint ACCESS_REPEATED = 2;
const uint ACCESS_SCATTERED = 3;

layout(constant_id = 0) const uint RANK = 1;
layout(constant_id = 1) const uint ROW_RANK = 0;
layout(constant_id = 2) const uint RUN = 4;      // elements: 1, 4, 8 or 16
layout(constant_id = 3) const bool EDGES = true;  // some runs reach past an end of their row

// A tensor's form holds, from the low byte up: its type, its access, the power of two up to 16 that divides the address of
// each of its runs, and whether all its rows are the same one.
#define FORM(n) layout(constant_id = 4 + n) const uint FORM_##n = TYPE_FLOAT32;
#define EACH_SOURCE(apply) apply(0) apply(1) apply(2) apply(3) apply(4) apply(5) apply(6) apply(7)
EACH_SOURCE(FORM) FORM(8)

uint form(uint tensor) {
#define FORM_CASE(n) if (tensor == n) return FORM_##n;
    EACH_SOURCE(FORM_CASE)
    return FORM_8;
}

#define TYPE_OF(form) ((form) & 0xFF)
#define SIZE_OF(form) ((form) & 0xF)
#define ACCESS_OF(form) ((form) >> 8 & 0xFF)
#define ALIGNMENT_OF(form) ((form) >> 16 & 0xFF)
#define HAS_ONE_ROW(form) ((form) >> 24 != 0)

layout(binding = 0, std430) uniform Parameters {
    Divisor sizes[MAX_RANK];
    int row_length;
    int offsets[MAX_SOURCES + 1];
    uint last_vectors[MAX_SOURCES + 1];
    int strides[MAX_SOURCES + 1][MAX_RANK];
    uint immediates[MAX_IMMEDIATES];
    Geometry geometry;
};

layout(binding = 1) buffer TargetWords { uint target_words[]; };
layout(binding = 1) buffer TargetPairs { uvec2 target_pairs[]; };
layout(binding = 1) buffer TargetVectors { uvec4 target_vectors[]; };

// CPU drivers store lane by lane and component by component, so components of 64 bits halve the cost.
#ifdef TEXELS
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(constant_id = 46) const bool LONG_STORES = false;
layout(binding = 1) buffer TargetLongs { uint64_t target_longs[]; };
layout(binding = 1) buffer TargetLongPairs { u64vec2 target_long_pairs[]; };
#endif

void store_pair(int index, uvec2 words) {
#ifdef TEXELS
    if (LONG_STORES) target_longs[index] = pack64(words); else
#endif
    target_pairs[index] = words;
}

void store_vector(int index, uvec4 words) {
#ifdef TEXELS
    if (LONG_STORES) target_long_pairs[index] = u64vec2(pack64(words.xy), pack64(words.zw)); else
#endif
    target_vectors[index] = words;
}

#ifdef TEXELS
// CPU drivers fetch a texel with one vector load a lane, and a storage buffer's vector with four checked scalar loads.
const bool CHEAP_WORDS = false;
#define DECLARE(n) layout(binding = 2 + n, rgba32ui) readonly uniform uimageBuffer source##n;
#define VECTOR_CASE(n) if (source == n) return imageLoad(source##n, int(index));
#else
const bool CHEAP_WORDS = true;
#define DECLARE(n)                                                               \
    layout(binding = 2 + n) readonly buffer Words##n { uint words##n[]; };       \
    layout(binding = 2 + n) readonly buffer Vectors##n { uvec4 source##n[]; };
#define VECTOR_CASE(n) if (source == n) return source##n[index];
#define WORD_CASE(n) if (source == n) return words##n[index];
#endif
EACH_SOURCE(DECLARE)

uvec4 fetch_vector(uint source, int wanted) {
    uint index = min(uint(wanted), last_vectors[source]);
    EACH_SOURCE(VECTOR_CASE)
    return uvec4(0);
}

uint fetch_word(uint source, int wanted) {
#ifdef TEXELS
    uvec4 vector = fetch_vector(source, wanted >> 2);
    uvec2 nearer = (wanted & 2) != 0 ? vector.zw : vector.xy;
    return (wanted & 1) != 0 ? nearer.y : nearer.x;
#else
    uint index = min(uint(wanted), last_vectors[source] * 4 + 3);
    EACH_SOURCE(WORD_CASE)
    return 0;
#endif
}

// The element that `index` names, counting through the axes from `first` up to `end`.
int displacement(uint tensor, uint index, uint first, uint end) {
    int total = 0;
    UNROLLED(i, RANK) {
        uint axis = RANK - 1 - i;
        if (axis >= first && axis < end) total += int(axis == first ? index : take_digit(index, sizes[axis])) * strides[tensor][axis];
    }
    return total;
}

int row_start(uint tensor, uint row) {
    return offsets[tensor] + (HAS_ONE_ROW(form(tensor)) ? 0 : displacement(tensor, row, 0, ROW_RANK));
}

// Up to 16 elements, in registers.
struct Run {
    Quad quads[4];
};

Run run_of(Quad each) {
    return Run(Quad[](each, each, each, each));
}

const ivec4 LANE = ivec4(0, 1, 2, 3);

Quad decoded(uint source, Quad bits) {
    return SIZE_OF(form(source)) == 8 ? bits : extended(TYPE_OF(form(source)), decode(TYPE_OF(form(source)), bits.low));
}

Quad load_elements(uint source, ivec4 indices) {
    uint size = SIZE_OF(form(source));
    ivec4 bytes = indices * int(size);
    Quad bits;
    UNROLLED(i, 4) {
        bits.low[i] = fetch_word(source, bytes[i] >> 2) >> (size < 4 ? bytes[i] << 3 & 31 : 0);
        bits.high[i] = fetch_word(source, (bytes[i] >> 2) + 1);
    }
    return decoded(source, bits);
}

Quad load_element(uint source, int index) {
    return load_elements(source, ivec4(index));
}

// Drops the first `skip` bytes of two vectors, and returns the next 16. `skip` is a multiple of `alignment`.
uvec4 shifted(uvec4 low, uvec4 high, int skip, uint alignment) {
    if (alignment < 16 && (skip & 8) != 0) {
        low = uvec4(low.zw, high.xy);
        high.xy = high.zw;
    }
    if (alignment < 8 && (skip & 4) != 0) {
        low = uvec4(low.yzw, high.x);
        high.x = high.y;
    }
    uint bits = uint(skip << 3 & 31);
    return alignment < 4 ? low >> bits | uvec4(low.yzw, high.x) << 1 << 31 - bits : low;
}

// `count` neighbouring elements, of 64 bytes at most. Whatever the compiler sees unused, it does not load.
Run load_run(uint source, int start, uint count) {
    uint size = SIZE_OF(form(source)), alignment = ALIGNMENT_OF(form(source));
    int at = start * int(size);
    uvec4 vectors[5];
    if (CHEAP_WORDS && count * size < 16) {
        uvec4 words = uvec4(fetch_word(source, at >> 2), fetch_word(source, (at >> 2) + 1), fetch_word(source, (at >> 2) + 2), 0);
        vectors[0] = shifted(words, words, at & 3, alignment);
    } else {
        UNROLLED(v, 5) vectors[v] = v * 16 < count * size + 16 - alignment ? fetch_vector(source, (at >> 4) + int(v)) : uvec4(0);
        UNROLLED(v, 4) vectors[v] = shifted(vectors[v], vectors[v + 1], at, alignment);
    }
    Run run;
    UNROLLED(q, 4) {
        Quad bits = Quad(vectors[q], uvec4(0));
        if (size == 1) bits.low = uvec4(vectors[0][q]) >> LANE * 8;
        if (size == 2) bits.low = (q % 2 == 0 ? vectors[q / 2].xxyy : vectors[q / 2].zzww) >> (LANE & 1) * 16;
        if (size == 8) {
            uvec4 first = vectors[q % 2 * 2], second = vectors[q % 2 * 2 + 1];
            bits = Quad(uvec4(first.xz, second.xz), uvec4(first.yw, second.yw));
        }
        run.quads[q] = decoded(source, bits);
    }
    return run;
}

const uint QUADS = (RUN + 3) / 4;
// It lets the compiler drop the other kinds of access before it unrolls a loop over the sources.
const bool ALL_FORWARD = ACCESS_OF(FORM_0 | FORM_1 | FORM_2 | FORM_3 | FORM_4 | FORM_5 | FORM_6 | FORM_7) == ACCESS_FORWARD;

// The run at a position in the row that begins at `start`.
Run load_from_row(uint source, int start, int position) {
    uint access = ALL_FORWARD ? ACCESS_FORWARD : ACCESS_OF(form(source));
    if (access == ACCESS_REPEATED) return run_of(load_element(source, start));
    Run run;
    if (access == ACCESS_SCATTERED) {
        UNROLLED(q, QUADS) {
            ivec4 indices;
            UNROLLED(i, 4) indices[i] = start + displacement(source, uint(max(position + int(q * 4 + i), 0)), ROW_RANK, RANK);
            run.quads[q] = load_elements(source, indices);
        }
        return run;
    }
    Run stored = load_run(source, access == ACCESS_FORWARD ? start + position : start - position - int(RUN - 1), RUN);
    UNROLLED(q, QUADS) run.quads[q] = Quad(stored.quads[QUADS - 1 - q].low.wzyx, stored.quads[QUADS - 1 - q].high.wzyx);
    return access == ACCESS_FORWARD ? stored : run;
}

const uint TARGET_SIZE = SIZE_OF(FORM_8), TARGET_ALIGNMENT = ALIGNMENT_OF(FORM_8), RUN_BYTES = RUN * TARGET_SIZE;
const bool STORES_WHOLE_RUNS = RUN_BYTES >= 4 && (TARGET_ALIGNMENT == 16 || TARGET_ALIGNMENT >= RUN_BYTES);

// A mask of the first `count` bytes of a word.
uint first_bytes(int count) {
    return count >= 4 ? ~0u : (1u << max(count, 0) * 8) - 1;
}

// Stores a run in the row that begins at `start`, but for the elements that are outside the row.
void store(int start, int position, Run run) {
    uint words[17];
    UNROLLED(w, 17) words[w] = 0;
    UNROLLED(q, QUADS) {
        uvec4 bits = encode(TYPE_OF(FORM_8), run.quads[q].low);
        UNROLLED(i, 4) {
            uint byte = (q * 4 + i) * TARGET_SIZE;
            words[byte / 4] |= bits[i] << byte % 4 * 8;
            if (TARGET_SIZE == 8) words[byte / 4 + 1] = run.quads[q].high[i];
        }
    }
    int at = (start + position) * int(TARGET_SIZE);
    int first = EDGES ? max(-position, 0) * int(TARGET_SIZE) : 0;
    int end = EDGES ? min(row_length - position, int(RUN)) * int(TARGET_SIZE) : int(RUN_BYTES);

    if (STORES_WHOLE_RUNS && first == 0 && end == RUN_BYTES) {
        if (RUN_BYTES == 4) target_words[at >> 2] = words[0];
        if (RUN_BYTES == 8) store_pair(at >> 3, uvec2(words[0], words[1]));
        UNROLLED(v, RUN_BYTES / 16) store_vector((at >> 4) + int(v), uvec4(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]));
        return;
    }
    int skew = TARGET_ALIGNMENT < 4 ? at & 3 : 0;
    UNROLLED(w, (RUN_BYTES + 3 + (TARGET_ALIGNMENT < 4 ? 4 - TARGET_ALIGNMENT : 0)) / 4) {
        uint word = words[w] << skew * 8 | (w > 0 ? words[max(w, 1) - 1] >> 1 >> 31 - skew * 8 : 0);
        uint mask = first_bytes(end + skew - int(4 * w)) & ~first_bytes(first + skew - int(4 * w));
        int index = (at >> 2) + int(w);
        if (mask == ~0u) {
            target_words[index] = word;
        } else if (TARGET_SIZE < 4 && mask != 0) {  // the word's other bytes belong to another invocation
            atomicAnd(target_words[index], ~mask);
            atomicOr(target_words[index], word & mask);
        }
    }
}

// What the target holds, if its elements have 32 or 64 bits. Sums that take several dispatches go on from it.
Quad stored_quad(int start) {
    Quad stored;
    UNROLLED(i, 4) {
        uint index = uint(start + int(i)) * (TARGET_SIZE / 4), last = last_vectors[TARGET] * 4 + 3;
        stored.low[i] = target_words[min(index, last)];
        stored.high[i] = target_words[min(index + 1, last)];
    }
    return stored;
}
