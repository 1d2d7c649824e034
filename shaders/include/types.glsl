// Element types, and their conversion between memory and registers.
//
// In a register every float is an FP32, every integer is extended to 64 bits, and a bool is 0 or 1. Nothing here needs
// 8-, 16- or 64-bit support from the device.

// The last hexadecimal digit is the size in bytes.
const uint TYPE_BOOL = 0x01;
const uint TYPE_INT4 = 0x11;
const uint TYPE_INT8 = 0x21;
const uint TYPE_INT16 = 0x22;
const uint TYPE_INT32 = 0x24;
const uint TYPE_INT64 = 0x28;
const uint TYPE_UINT8 = 0x31;
const uint TYPE_UINT16 = 0x32;
const uint TYPE_UINT32 = 0x34;
const uint TYPE_UINT64 = 0x38;
const uint TYPE_FLOAT8_E4M3FN = 0x41;
const uint TYPE_FLOAT8_E5M2 = 0x51;
const uint TYPE_FLOAT16 = 0x52;
const uint TYPE_BFLOAT16 = 0x62;
const uint TYPE_FLOAT32 = 0x64;

const uint SIGN = 0x80000000u, INFINITE = 0x7F800000u, NOT_A_NUMBER = 0x7FC00000u;

#define F(bits) uintBitsToFloat(bits)
#define BITS(floats) floatBitsToUint(floats)

// Four elements. The compiler drops `high` wherever nothing needs more than 32 bits.
struct Quad {
    uvec4 low, high;
};

Quad quad(uvec4 bits) {
    return Quad(bits, uvec4(ivec4(bits) >> 31));
}

Quad quad(ivec4 integers) {
    return quad(uvec4(integers));
}

Quad quad(vec4 floats) {
    return quad(BITS(floats));
}

Quad quad(bvec4 truths) {
    return quad(uvec4(truths));
}

Quad extended(uint type, uvec4 bits) {
    return type == TYPE_UINT32 ? Quad(bits, uvec4(0)) : quad(bits);
}

Quad choose(bvec4 condition, Quad when_true, Quad when_false) {
    return Quad(mix(when_false.low, when_true.low, condition), mix(when_false.high, when_true.high, condition));
}

// By its bits, since a driver in plain mode may assume that no float is a NaN.
bvec4 is_nan(uvec4 bits) {
    return greaterThan(bits & ~SIGN, uvec4(INFINITE));
}

// A float format narrower than FP32 in both fields. `overflow` encodes what is too large: infinity, or NaN if it has none.
struct SmallFloat {
    uint exponent_bits, fraction_bits, overflow;
};

SmallFloat small_float(uint type) {
    if (type == TYPE_FLOAT16) return SmallFloat(5, 10, 0x7C00);
    return type == TYPE_FLOAT8_E5M2 ? SmallFloat(5, 2, 0x7C) : SmallFloat(4, 3, 0x7F);
}

// The FP32 exponent field that goes with the format's exponent field of zero.
uint exponent_offset(SmallFloat format) {
    return 128 - (1 << format.exponent_bits - 1);
}

// An FP32 whose last bit is worth as much as a subnormal's. Adding it lines a small value up as an integer, and rounds it.
uvec4 subnormal_anchor(SmallFloat format) {
    return uvec4(exponent_offset(format) + 24 - format.fraction_bits << 23);
}

uvec4 widen(SmallFloat format, uvec4 bits) {
    uint width = format.exponent_bits + format.fraction_bits;
    uvec4 magnitude = bits & (1 << width) - 1, anchor = subnormal_anchor(format);
    uvec4 value = (magnitude << 23 - format.fraction_bits) + (exponent_offset(format) << 23);
    value = mix(value, BITS(F(anchor + magnitude) - F(anchor)), lessThan(magnitude, uvec4(1 << format.fraction_bits)));
    value |= mix(uvec4(0), uvec4(INFINITE), greaterThanEqual(magnitude, uvec4(format.overflow)));
    return value | bits >> width << 31;
}

uvec4 rounded_to_even(uvec4 bits, uint dropped) {
    return bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped;
}

// packHalf2x16 would do for FP16, but its rounding is the driver's choice.
uvec4 narrow(SmallFloat format, uvec4 bits) {
    uint width = format.exponent_bits + format.fraction_bits;
    uvec4 magnitude = bits & ~SIGN, anchor = subnormal_anchor(format);
    uvec4 value = rounded_to_even(magnitude - (exponent_offset(format) << 23), 23 - format.fraction_bits);
    bvec4 subnormal = lessThan(magnitude, uvec4(exponent_offset(format) + 1 << 23));
    value = min(mix(value, BITS(F(magnitude) + F(anchor)) - anchor, subnormal), format.overflow);
    return mix(value, uvec4((1 << width) - 1), is_nan(bits)) | bits >> 31 << width;
}

// Vulkan lets unpackHalf2x16 flush subnormals. It is much the faster, so it is used on devices that keep them.
layout(constant_id = 49) const bool HALF_SUBNORMALS = false;

// Bits above the element's own are ignored.
uvec4 decode(uint type, uvec4 bits) {
    switch (type) {
    case TYPE_BOOL: return min(bits & 0xFF, 1);
    case TYPE_INT4: return uvec4(ivec4(bits << 28) >> 28);
    case TYPE_INT8: return uvec4(ivec4(bits << 24) >> 24);
    case TYPE_INT16: return uvec4(ivec4(bits << 16) >> 16);
    case TYPE_UINT8: return bits & 0xFF;
    case TYPE_UINT16: return bits & 0xFFFF;
    case TYPE_BFLOAT16: return bits << 16;
    case TYPE_FLOAT16:
        if (HALF_SUBNORMALS) {
            return BITS(vec4(unpackHalf2x16(bits.x).x, unpackHalf2x16(bits.y).x, unpackHalf2x16(bits.z).x, unpackHalf2x16(bits.w).x));
        }  // Otherwise it falls through.
    case TYPE_FLOAT8_E4M3FN:
    case TYPE_FLOAT8_E5M2: return widen(small_float(type), bits);
    default: return bits;
    }
}

// Floats round to nearest even, and integers wrap.
uvec4 encode(uint type, uvec4 value) {
    switch (type) {
    case TYPE_INT4: return value & 0xF;
    case TYPE_INT8:
    case TYPE_UINT8: return value & 0xFF;
    case TYPE_INT16:
    case TYPE_UINT16: return value & 0xFFFF;
    case TYPE_BFLOAT16: return mix(rounded_to_even(value, 16), uvec4(NOT_A_NUMBER >> 16), is_nan(value));
    case TYPE_FLOAT16:
    case TYPE_FLOAT8_E4M3FN:
    case TYPE_FLOAT8_E5M2: return narrow(small_float(type), value);
    default: return value;
    }
}
