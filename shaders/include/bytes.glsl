// Factors of 8 bits, four to a word, for the instructions that multiply signed bytes.
//
// Less its zero-point, a factor needs nine bits. So it is packed with a shift added, which the sums then lose again:
//   sum (a - p)(b - q) = sum ab - sum aq - sum pb + terms * pq

layout(constant_id = 61) const bool SHIFTS_LHS = false;
layout(constant_id = 62) const bool SHIFTS_RHS = false;

uint shift_of(uint source) {
    return geometry.zero_points[source] - (TYPE_OF(form(source)) == TYPE_UINT8 ? 128 : 0);
}

uint packed_bytes(uint source, uvec4 centred_factors) {
    uvec4 bytes = (centred_factors + shift_of(source) & 0xFF) << LANE * 8;
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// The last of those terms, for a kernel that takes `step` values of k a trip.
uint product_of_shifts(Slice slice, uint step) {
    return ceil_div(slice.k_end - slice.k, step) * step * shift_of(LHS) * shift_of(RHS);
}
