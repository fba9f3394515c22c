"""The time and peak memory of every public entry point, on small and large inputs.

    python -m benchmarks.speed [SECTION ...] [--data FOLDER] [--only TEXT]
        [--alone] [--device cuda]

Each measurement runs in a process of its own. A time is the median of up to five
runs, or of fewer once 0.5 s are spent. Memory is the process's peak above its
imports, inputs included; for the command line it is the whole command's.

With `--device cuda`, that is the default device. A first run is then not timed, and
memory is the peak on the GPU.

A baseline that is marked "alone" does only part of the job, and is a floor. One that
would take long, or gigabytes, on a large input is run on the small one only.

`protocol` and `matmul` read the public data. The other sections make their own.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.tables import print_header, print_row
from benchmarks.workloads import CommandPeak, Run, Workload, protocol

SECTIONS = [
    "protocol",
    "estimators",
    "workflow",
    "curves",
    "selection",
    "tools",
    "scale",
]
RUNS, ENOUGH_SECONDS = 5, 0.5
RSS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    result: np.ndarray | None


def workloads(section: str, folder: str | None) -> list[Workload]:
    module = importlib.import_module(f"benchmarks.workloads.{section}")
    return list(module.workloads(folder) if module is protocol else module.workloads())


def timed(run: Run) -> tuple[float, object]:
    seconds: list[float] = []
    while len(seconds) < RUNS and sum(seconds) < ENOUGH_SECONDS:
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    return statistics.median_low(seconds), result


def max_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(
    section: str, given: argparse.Namespace, place: int, ours: bool
) -> Measurement:
    workload = workloads(section, given.data)[place]
    imports, on_gpu = max_rss(), given.device == "cuda"
    if on_gpu:
        torch.set_default_device(given.device)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        torch.manual_seed(0)
        run = workload.ours() if ours else workload.theirs()
        if on_gpu:
            run = partial(finished_on_gpu, run)
            run()
        seconds, result = timed(run)
    peak = result.max_rss if isinstance(result, CommandPeak) else max_rss() - imports
    megabytes = (
        torch.cuda.max_memory_allocated() / 2**20 if on_gpu else peak / RSS_PER_MEGABYTE
    )
    numbers = result.cpu().numpy() if workload.same_result else None
    return Measurement(seconds, megabytes, numbers)


def finished_on_gpu(run: Run) -> object:
    result = run()
    torch.cuda.synchronize()
    return result


def report(section: str, given: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    columns = "Input", "Seconds", "MB", "Baseline", "Its seconds", "Its MB", "Speed-up"
    print_header(section.capitalize(), *columns)
    ratios = []
    for place, workload in enumerate(workloads(section, given.data)):
        if given.only not in workload.name:
            continue
        ours = pool.submit(measure, section, given, place, True).result()
        beside = [""] * 4
        if workload.theirs is not None and not given.alone:
            theirs = pool.submit(measure, section, given, place, False).result()
            if workload.same_result:
                np.testing.assert_allclose(ours.result, theirs.result, 1e-5, 1e-6)
            ratios.append(theirs.seconds / ours.seconds)
            beside = [workload.baseline, *cells(theirs), f"{ratios[-1]:.3g}"]
        print_row(f"`{workload.name}`", workload.size, *cells(ours), *beside)
    if section == "protocol" and ratios:
        print_row(
            "Geometric mean", *[""] * 6, f"{statistics.geometric_mean(ratios):.1f}"
        )


def cells(measurement: Measurement) -> tuple[str, str]:
    return f"{measurement.seconds:.3g}", f"{measurement.megabytes:.0f}"


def report_matmul_share(folder: str | None) -> None:
    """EM's arithmetic rate, over that of a large float64 product on this machine."""
    A = torch.rand(2000, 2000, dtype=torch.float64)
    peak = 2 * len(A) ** 3 / timed(lambda: A @ A)[0]
    print_header(
        "EM", "GFLOP", "GFLOP/s", f"Share of matmul's {peak / 1e9:.0f} GFLOP/s"
    )
    for name, run in protocol.em_runs(folder).items():
        work = protocol.operations(run)
        rate = work / timed(run)[0]
        print_row(
            f"`{name}`", f"{work / 1e9:.2f}", f"{rate / 1e9:.1f}", f"{rate / peak:.0%}"
        )


def main() -> None:
    known = [*SECTIONS, "matmul"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(known))
    parser.add_argument("--data", type=os.path.abspath, help="the public data's folder")
    parser.add_argument("--only", default="", help="text that a row's name must have")
    parser.add_argument("--alone", action="store_true", help="skip the baselines")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(known):
        parser.error(
            f"there is no section {min(unknown)}; choose from {', '.join(known)}"
        )

    # Forking one clean server spares each measurement the imports.
    context = multiprocessing.get_context("forkserver")
    chosen = given.sections or known
    modules = ["preload", *(section for section in chosen if section in SECTIONS)]
    context.set_forkserver_preload([f"benchmarks.workloads.{m}" for m in modules])
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for section in chosen:
            if section == "matmul":
                report_matmul_share(given.data)
            else:
                report(section, given, pool)


if __name__ == "__main__":
    main()
