// What every kernel starts with.
#extension GL_EXT_control_flow_attributes : require

// A loop over a specialization constant, flattened so that the arrays it indexes stay in registers.
#define UNROLLED(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

uint ceil_div(uint value, uint divisor) {
    return (value + divisor - 1) / divisor;
}
