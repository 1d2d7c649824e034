// Loads four floats from any element of a buffer, using aligned vector loads only.

#ifdef TEXEL_LOADS
// CPU drivers fetch a texel with one vector load a lane, and a storage buffer's vec4 with four checked scalar loads.
#define OPERAND(number, name) layout(binding = number, rgba32f) readonly uniform imageBuffer name
#define FETCH(operand, index) imageLoad(operand, int(index))
#else
#define OPERAND(number, name) layout(binding = number) readonly buffer name##_block { vec4 name[]; }
#define FETCH(operand, index) operand[index]
#endif

// The four elements that start `skip % 4` elements into `low`.
vec4 shifted(vec4 low, vec4 high, uint skip) {
    bool by_two = (skip & 2) != 0;
    vec4 head = mix(low, vec4(low.zw, high.xy), bvec4(by_two));
    return mix(head, vec4(head.yzw, by_two ? high.z : high.x), bvec4((skip & 1) != 0));
}

// The four elements from `start + ahead` on, where `ahead` is a multiple of 4.
// Neighbouring loads that differ only in `ahead` share the vector between them.
#define LOAD(operand, aligned, start, ahead)                        \
    ((aligned) ? FETCH(operand, (start) / 4 + (ahead) / 4)          \
               : shifted(FETCH(operand, (start) / 4 + (ahead) / 4), \
                         FETCH(operand, (start) / 4 + (ahead) / 4 + 1), start))
