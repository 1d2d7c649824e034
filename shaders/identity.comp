// IDENTITY: copies COUNT 32-bit elements as integers, so that NaN payloads and subnormals survive.
//
// Tensors are padded to whole vectors, so each invocation moves VECTORS of them, a workgroup's width apart.
// A dispatch covers vectors `first` to `end`; each binding is a window that starts at vector `*_base`.
#version 460
#include "include/common.glsl"

layout(constant_id = 0) const uint COUNT = 1;
layout(constant_id = 1) const uint WIDTH = 64;
layout(constant_id = 2) const uint VECTORS = 1;
layout(local_size_x_id = 1) in;

layout(binding = 0, std430) uniform Parameters { uint first, end, source_base, target_base; };
layout(binding = 2) readonly buffer Source { uvec4 source[]; };
layout(binding = 1) writeonly buffer Target { uvec4 target[]; };

const bool WHOLE_WORKGROUPS = COUNT % (WIDTH * VECTORS * 4) == 0;

void main() {
    UNROLLED(v, VECTORS) {
        uint index = first + (gl_WorkGroupID.x * VECTORS + v) * WIDTH + gl_LocalInvocationID.x;
        if (WHOLE_WORKGROUPS || index < end) target[index - target_base] = source[index - source_base];
    }
}
