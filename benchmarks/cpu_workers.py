"""Gives each of lavapipe's compute threads a core of its own, in every runtime that is timed.

In a virtual machine, Linux often wakes them all on the core of the thread that woke them, and a dispatch ends before
they are moved apart. A network then takes twice as long, or not, from one second to the next.
"""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path


def spread_workers(pid: int) -> bool:
    """Whether it found them. They have no name, but start right after as many rasterizer threads, which do."""
    if sys.platform != "linux":
        return False
    with suppress(OSError):
        tasks = sorted((int(task.name), (task / "comm").read_bytes()) for task in Path(f"/proc/{pid}/task").iterdir())
        named = [place for place, (_, name) in enumerate(tasks) if name.startswith(b"llvmpipe-")]
        cores = sorted(os.sched_getaffinity(pid))
        workers = [tid for tid, _ in tasks[named[-1] + 1 :][: len(named)]] if named else []
        if len(workers) == len(named) == len(cores) and {t.native_id for t in threading.enumerate()}.isdisjoint(
            workers
        ):
            for tid, core in zip(workers, cores, strict=True):
                os.sched_setaffinity(tid, {core})
            return True
    return False
