"""What users hold: Device, Tensor, Program and Job."""
