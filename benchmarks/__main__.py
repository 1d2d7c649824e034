"""Times vkaccel beside the best Vulkan peer and against the device's ceilings."""

import argparse
import os

from rich.console import Console

import vkaccel
from benchmarks import tables
from benchmarks.attention import attention
from benchmarks.cpu_workers import spread_workers
from benchmarks.cuda import cuda
from benchmarks.networks import networks
from benchmarks.replay import replay
from benchmarks.runtimes import PEERS
from benchmarks.shapes import shapes

TABLES = {
    "matmul": tables.matmul,
    "operators": tables.operators,
    "networks": networks,
    "attention": attention,
    "shapes": shapes,
    "replay": replay,
    "cuda": cuda,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=list(TABLES), help="the default is all")
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match this expression")
    parser.add_argument("--peers-python", required=True, help="the Python that has benchmarks/requirements.txt")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--torch-python", default="python3", help="a Python that may have PyTorch")
    parser.add_argument("--torch-device", default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runtime in each round")
    parser.add_argument("--seed", type=int, default=1, help="draws the operators' shapes")
    options = parser.parse_args()

    console = Console(width=200, markup=False, highlight=False)
    with vkaccel.Device() as device:
        spread_workers(os.getpid())
        console.print(f"{device.info.name}; {device.info.driver}")
        for name in [options.table] if options.table else TABLES:
            console.print(TABLES[name](device, options))


if __name__ == "__main__":
    main()
