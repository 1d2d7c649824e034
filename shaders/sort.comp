// One pass of a merge sort that keeps the first `kept` of each row, for TOPK. It moves positions, not values.
//
// The positions of a row are in sorted lists, each of which stands for `span` of its elements. An item is one entry of a
// list. It finds how many of the neighbouring list come before it, and so its place in the two lists' merger.
#version 460
#include "include/common.glsl"

struct Geometry {
    uint items, trips;
    Divisor entries, lists;  // in a list, and in a row
    uint span, elements, kept, merged_entries;
    uint ascending;
};

#include "include/tensors.glsl"
#include "include/items.glsl"

const uint VALUES = 0, POSITIONS = 1;

// An unsigned number that follows the values' order, high half first. NaN is the largest.
uvec2 key_at(uint row, uint position) {
    Quad value = load_element(VALUES, row_start(VALUES, row) + int(position));
    uint type = TYPE_OF(form(VALUES)), low = value.low.x;
    uvec2 key = uvec2(value.high.x ^ (type == TYPE_UINT64 ? 0 : SIGN), low);
    if (type >= TYPE_FLOAT8_E4M3FN) key = uvec2(is_nan(value.low).x, low >= SIGN ? SIGN - (low & ~SIGN) : SIGN + low);
    if (type >= TYPE_FLOAT8_E4M3FN) key.y &= key.x - 1;
    return geometry.ascending != 0 ? ~key : key;
}

uint position_at(uint row, uint list, uint entry) {
    uint stored = load_element(POSITIONS, row_start(POSITIONS, row) + int(list * geometry.entries.value + entry)).low.x;
    return geometry.span == 1 ? list : stored;
}

uint length_of(uint list) {
    return min(geometry.entries.value, geometry.elements - min(list * geometry.span, geometry.elements));
}

void work(uint item) {
    uint entry = take_digit(item, geometry.entries), list = take_digit(item, geometry.lists), row = item;
    if (entry >= length_of(list)) return;
    uint position = position_at(row, list, entry), before = 0, end = length_of(list ^ 1);
    uvec2 key = key_at(row, position);
    while (before < end) {
        uint middle = (before + end) / 2;
        uvec2 other = key_at(row, position_at(row, list ^ 1, middle));
        // Of equal values, the earlier comes first.
        bool ahead = other.x != key.x ? other.x > key.x : other.y != key.y ? other.y > key.y : (list & 1) != 0;
        before = ahead ? middle + 1 : before;
        end = ahead ? end : middle;
    }
    int start = row_start(TARGET, row) + int(list / 2 * geometry.merged_entries + entry + before);
    if (entry + before < geometry.kept) store(start, 0, run_of(quad(uvec4(position))));
}
