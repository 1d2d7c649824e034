"""Times PyTorch on one workload, with its tensors on the device: torch_peer.py DEVICE WORKLOAD DTYPE SIZE"""

import sys

import torch
from torch.utils.benchmark import Timer

device, workload, dtype, size = sys.argv[1], sys.argv[2], getattr(torch, sys.argv[3]), int(sys.argv[4])
torch.set_float32_matmul_precision("highest")  # no TF32
x = torch.randn((size, size) if workload == "MATMUL" else (4, 8, size // 2, 64), device=device, dtype=dtype)
statement = "x @ x" if workload == "MATMUL" else "torch.nn.functional.scaled_dot_product_attention(x, x, x)"
print(Timer(statement, globals={"x": x}, num_threads=torch.get_num_threads()).blocked_autorange(min_run_time=1).median)
