// Cooperative matrices: a subgroup multiplies MATRIX_M x MATRIX_K by MATRIX_K x MATRIX_N. The sizes are the device's.
// Factors are FP16, or signed bytes if BYTES is defined, and sums have 32 bits. In shared memory all of them lie in words.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

#ifdef BYTES
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define FACTOR int8_t
#define SUM int
const uint PER_WORD = 4;
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define FACTOR float16_t
#define SUM float
const uint PER_WORD = 2;
#endif

layout(constant_id = 80) const uint MATRIX_M = 16;
layout(constant_id = 81) const uint MATRIX_N = 16;
layout(constant_id = 82) const uint MATRIX_K = 16;

#define Left coopmat<FACTOR, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<FACTOR, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<SUM, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Words added to each row of a tile. They spread a matrix's rows over the banks, and keep them aligned to 16 bytes.
const uint SKEW = 4;

// Exact for values that came from FP16 or FP8. A device that may flush FP16's subnormals does not run these kernels.
uvec2 packed_halves(uvec4 floats) {
    return uvec2(packHalf2x16(F(floats.xy)), packHalf2x16(F(floats.zw)));
}
