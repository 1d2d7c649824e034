// Execution modes cannot be specialization constants, so a float kernel is built once for each mode:
//   MODE_plain   asks nothing of the device
//   MODE_ieee    keeps NaN, infinities and the sign of zero, which drivers may otherwise optimize away
//   MODE_strict  also rounds to nearest even, and never fuses a multiplication into an addition
#extension GL_EXT_spirv_intrinsics : require

#ifndef MODE_plain
spirv_execution_mode(capabilities = [4466], 4461, 32);  // SignedZeroInfNanPreserve
#endif

#ifdef MODE_strict
spirv_execution_mode(capabilities = [4467], 4462, 32);  // RoundingModeRTE

vec4 float_multiply_add(vec4 a, vec4 b, vec4 sum) {
    precise vec4 total = sum + a * b;
    return total;
}
#else
#define float_multiply_add fma
#endif
