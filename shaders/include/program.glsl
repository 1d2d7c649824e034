// A micro-program in specialization constants, which the driver folds to straight code. It is the whole of an elementwise
// kernel, and the epilogue of the others.
//
// A step's bytes are, from the low one up: an opcode and three operand registers. The registers are the kernel's own
// result, then the sources, then the immediates, then one for the result of each step.
#include "arithmetic.glsl"

const uint OP_MEAN = 91;    // as OP_TOTAL, over the row's length
const uint OP_RECIPROCAL_TOTAL = 92;
const uint OP_TOTAL = 93;   // totals[b], which rows.comp works out from a
const uint OP_ROUND = 94;   // rounds a to the type whose code is in place of b
const uint OP_LOOKUP = 95;  // element a of the source TABLE

const uint MAX_STEPS = 24;
const uint MAX_TOTALS = 3;
const uint FIRST_IMMEDIATE = 1 + MAX_SOURCES, FIRST_RESULT = FIRST_IMMEDIATE + MAX_IMMEDIATES;

layout(constant_id = 14) const uint FIRST_OPERAND = 0;  // earlier sources are the kernel's own
layout(constant_id = 15) const uint OPERANDS = 0;
layout(constant_id = 16) const uint IMMEDIATES = 0;
layout(constant_id = 17) const uint STEPS = 0;
layout(constant_id = 18) const uint RESULT = 0;  // the register that is stored
const uint TABLE = MAX_SOURCES - 1;

#define STEP_CONSTANT(n) layout(constant_id = 20 + n) const uint STEP_##n = 0;
#define EACH_STEP(apply)                                                                                          \
    apply(0) apply(1) apply(2) apply(3) apply(4) apply(5) apply(6) apply(7) apply(8) apply(9) apply(10) apply(11) \
    apply(12) apply(13) apply(14) apply(15) apply(16) apply(17) apply(18) apply(19) apply(20) apply(21) apply(22) apply(23)
EACH_STEP(STEP_CONSTANT)

uint step_at(uint number) {
#define STEP_CASE(n) if (number == n) return STEP_##n;
    EACH_STEP(STEP_CASE)
    return 0;
}

Quad totals[MAX_TOTALS];
// Not every compiler moves a division out of the loop along a row, so these are worked out with each total.
vec4 means[MAX_TOTALS], reciprocal_totals[MAX_TOTALS];

// What the program leaves in a register, for one run of a row.
Run evaluated(uint row, int position, Run own, uint wanted) {
    Run operands[MAX_SOURCES];
    UNROLLED(i, OPERANDS) operands[i] = load_from_row(FIRST_OPERAND + i, row_start(FIRST_OPERAND + i, row), position);

    Run results;
    UNROLLED(q, QUADS) {
        Quad registers[FIRST_RESULT + MAX_STEPS];
        registers[0] = own.quads[q];
        UNROLLED(i, OPERANDS) registers[1 + i] = operands[i].quads[q];
        UNROLLED(i, IMMEDIATES) registers[FIRST_IMMEDIATE + i] = quad(uvec4(immediates[i]));
        UNROLLED(number, STEPS) {
            uvec4 fields = uvec4(step_at(number)) >> LANE * 8 & 0xFF;
            Quad a = registers[fields.y], result;
            if (USES(OP_ROUND) && fields.x == OP_ROUND) {
                result = extended(fields.z, decode(fields.z, encode(fields.z, a.low)));
            } else if (USES(OP_TOTAL) && fields.x == OP_TOTAL) {
                result = totals[fields.z];
            } else if (USES(OP_MEAN) && fields.x == OP_MEAN) {
                result = quad(means[fields.z]);
            } else if (USES(OP_RECIPROCAL_TOTAL) && fields.x == OP_RECIPROCAL_TOTAL) {
                result = quad(reciprocal_totals[fields.z]);
            } else if (USES(OP_LOOKUP) && fields.x == OP_LOOKUP) {
                result = load_elements(TABLE, offsets[TABLE] + ivec4(a.low));
            } else {
                result = apply(fields.x, a, registers[fields.z], registers[fields.w]);
            }
            registers[FIRST_RESULT + number] = result;
        }
        results.quads[q] = registers[wanted];
    }
    return results;
}

// Only the store is conditional, so that the calls of an unrolled loop share what they have in common.
void finish(bool wanted, uint row, int position, Run own) {
    int start = row_start(TARGET, row);
    Run results = evaluated(row, position, own, RESULT);
    if (wanted) store(start, position, results);
}
