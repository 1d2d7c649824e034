"""What the compiler gives the runtime, as plain data: a Plan, the sizes in it, and the limits that it respects."""
