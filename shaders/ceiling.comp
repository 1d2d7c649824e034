// Measures what no kernel can beat: multiply-adds with no memory traffic, or reads with next to no arithmetic.
//
// Each invocation adds up READS vectors, a workgroup's width apart, then runs CHAINS independent vec4 multiply-adds,
// REPEATS times a trip, for TRIPS trips. It stores a result only if that is negative, which the compiler cannot rule out.
#version 460
#include "include/common.glsl"

layout(constant_id = 0) const uint WIDTH = 64;
layout(constant_id = 1) const uint READS = 1;
layout(constant_id = 2) const uint CHAINS = 2;
layout(constant_id = 3) const uint REPEATS = 16;
layout(constant_id = 4) const uint TRIPS = 0;
layout(local_size_x_id = 0) in;

layout(binding = 0, rgba32ui) readonly uniform uimageBuffer source;
layout(binding = 1) writeonly buffer Sink { vec4 sink; };

void main() {
    vec4 seed = vec4(0);
    UNROLLED(i, READS) {
        seed += uintBitsToFloat(imageLoad(source, int((gl_WorkGroupID.x * READS + i) * WIDTH + gl_LocalInvocationID.x)));
    }

    vec4 chains[CHAINS];
    UNROLLED(chain, CHAINS) chains[chain] = seed + chain;
    for (uint trip = 0; trip < TRIPS; trip++) {
        UNROLLED(repeat, REPEATS) UNROLLED(chain, CHAINS) chains[chain] = fma(chains[chain], seed.xxxx, seed.yyyy);
    }

    vec4 total = vec4(0);
    UNROLLED(chain, CHAINS) total += chains[chain];
    if (any(lessThan(total, vec4(0)))) sink = total;
}
