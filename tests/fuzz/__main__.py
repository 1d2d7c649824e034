"""Feeds damaged files to a reader. Each must give a valid Graph or a vkaccel.Error, within 5 s and 2 GiB."""

import argparse
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

SECONDS, BYTES = 5, 2**31


class Overdue(BaseException):
    pass


def overdue(*_):
    raise Overdue


def seeded(kind, numbers, runs):
    from tests.fuzz import targets

    counts, sample, (_, hard) = Counter(), [], resource.getrlimit(resource.RLIMIT_AS)
    targets.seeds(kind)
    signal.signal(signal.SIGALRM, overdue)
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, hard))
    for number in numbers:
        data = targets.mutated(kind, number)
        try:
            signal.alarm(SECONDS)
            graph = targets.accepted(data)
            counts["accepted" if graph else "refused"] += 1
            sample += [number] * (graph is not None)
        except (Exception, Overdue):
            counts["FAILED"] += 1
            print(f"file {number}: {traceback.format_exc(-3)}", flush=True)
        finally:
            signal.alarm(0)
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))  # drivers reserve far more addresses than they use
    for number in sample[:: max(1, len(sample) // runs)] if runs else ():
        try:
            counts["run"] += targets.run_if_small(data := targets.mutated(kind, number), targets.accepted(data))
        except Exception:
            counts["FAILED"] += 1
            print(f"running file {number}: {traceback.format_exc(-3)}", flush=True)
    print(f"{kind}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}")
    return counts["FAILED"] > 0


def guided(kind, seconds):
    import atheris

    with atheris.instrument_imports(include=["vkaccel"]):
        from tests.fuzz import targets

        files = targets.seeds(kind)  # which imports what vkaccel imports only when it needs it
    with tempfile.TemporaryDirectory() as corpus:
        for number, data in enumerate(files):
            Path(corpus, str(number)).write_bytes(data)
        # Counting coverage slows Python about four times.
        options = [f"-max_total_time={seconds}", f"-timeout={4 * SECONDS}", f"-rss_limit_mb={BYTES >> 20}"]
        atheris.Setup([sys.argv[0], corpus, *options, f"-artifact_prefix={tempfile.gettempdir()}/"], targets.accepted)
        atheris.Fuzz()


parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("kind", choices=["tosa", "onnx"])
parser.add_argument("--files", type=int, default=50_000, help="how many seeded mutations")
parser.add_argument("--first", type=int, default=0, help="the number of the first")
parser.add_argument("--runs", type=int, default=200, help="about how many of those that are accepted to run")
parser.add_argument("--atheris", type=int, metavar="SECONDS", help="follow coverage instead, with atheris")
given = parser.parse_args()
numbers = range(given.first, given.first + given.files)
sys.exit(guided(given.kind, given.atheris) if given.atheris else seeded(given.kind, numbers, given.runs))
