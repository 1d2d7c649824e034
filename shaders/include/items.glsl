// The main loop of a kernel whose invocations do not cooperate. It calls `work` once for each of geometry.items.
//
// An invocation takes geometry.trips items, a workgroup's width apart.

layout(constant_id = 13) const uint WIDTH = 64;
layout(local_size_x_id = 13) in;

void work(uint item);

void main() {
    uint item = gl_WorkGroupID.x * geometry.trips * WIDTH + gl_LocalInvocationID.x;
    uint end = min(geometry.items, item + geometry.trips * WIDTH);
    [[dont_unroll]] for (; item < end; item += WIDTH) work(item);
}

// Where the `number`th run of a row starts. Runs follow the target's alignment, so the first may start before the row.
int aligned_position(int target_start, uint number) {
    return int(number * RUN) - (EDGES ? target_start & int(RUN - 1) : 0);
}
