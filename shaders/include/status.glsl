// The words that the host reads after a job. A kernel defines STATUS_BINDING before it includes this file.

layout(binding = STATUS_BINDING) buffer Status { uint status[]; };

// Notes a value that is out of range.
void report(uint at, Quad value) {
    status[at] = 1;
    status[at + 1] = value.low.x;
    status[at + 2] = value.high.x;
}
