"""Time a job against its baselines: interleaved repeats, medians, peak memory, equal outputs."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
import torch

import posthoc_uq as uq

PACKAGE_NAME = "posthoc-uq"
MAX_REPEATED_SECONDS = 10  # A function whose warm-up takes longer is not timed on every repeat.


@dataclass
class BenchmarkCase:
    """A function that runs a job with posthoc-uq, and the baselines that run the same job."""

    job: str
    function: Callable
    baselines: dict[str, Callable]  # Of the keys "name#variant" of one name, the fastest is timed.
    tolerance: float | None = 1e-4  # Of the outputs' difference; None if they are not comparable.
    call_count: int = 1  # The calls per measurement, for jobs of about a millisecond.
    thread_count: int | None = None  # By default, torch's current number of threads.
    reports_overhead: bool = False  # Whether to report the difference of the times as well.


@contextlib.contextmanager
def track_added_memory():
    """Yield a list whose one item is the peak increase of this process's RSS, in MB."""
    process, stop_event, peak = psutil.Process(), threading.Event(), [0.0]
    initial_rss = process.memory_info().rss

    def poll_memory():
        while not stop_event.wait(0.002):
            peak[0] = max(peak[0], (process.memory_info().rss - initial_rss) / 1e6)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peak
    finally:
        stop_event.set()
        thread.join()


@contextlib.contextmanager
def limit_threads(thread_count):
    """Set torch's number of threads inside the context, unless `thread_count` is None."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def time_call(function):
    """Return the seconds of one call with an empty feature cache, and its output on the host."""
    uq.clear_cache()
    start_time = time.perf_counter()
    output = function()
    if isinstance(output, torch.Tensor):
        output = output.numpy(force=True)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, output


def measure_seconds(function, call_count=1):
    """Return the mean seconds of `call_count` calls, each with an empty feature cache."""
    return statistics.fmean(time_call(function)[0] for _ in range(call_count))


def select_batch_size(predict, X, batch_sizes):
    """Return the batch size at which ``predict(X, batch_size)`` is fastest after a warm-up."""

    def measure_batch_size(batch_size):
        measure_seconds(lambda: predict(X[:batch_size], batch_size))
        return measure_seconds(lambda: predict(X, batch_size))

    return min(batch_sizes, key=measure_batch_size)


def compare_outputs(case, name, actual, expected):
    """Return the formatted maximum difference; raise if it exceeds the case's tolerance."""
    if case.tolerance is None or np.shape(actual) != np.shape(expected):
        return ""
    difference = np.abs(np.asarray(actual, float) - np.asarray(expected, float)).max()
    if not difference <= case.tolerance:
        raise AssertionError(
            f"{case.job}: the output differs from that of {name} by {difference}; "
            f"the tolerance is {case.tolerance}."
        )
    return f"{difference:.0e}"


def run_case(case, repeat_count, slow_repeat_count=1):
    """Return one record per baseline.

    A function that exceeds `MAX_REPEATED_SECONDS` is timed `slow_repeat_count` times after its
    warm-up. If that is 0, the warm-up is its measurement.
    """
    functions = {PACKAGE_NAME: case.function, **case.baselines}
    warmup_seconds, outputs, memory, fastest_variants = {}, {}, {}, {}
    with limit_threads(case.thread_count):
        for name, function in functions.items():
            uq.clear_cache()
            with track_added_memory() as peak:
                warmup_seconds[name], outputs[name] = time_call(function)
            memory[name] = peak[0]
        for name in sorted(functions, key=warmup_seconds.get):
            fastest_variants.setdefault(name.partition("#")[0], name)
        timings = {name: [] for name in functions if name in fastest_variants.values()}
        for repeat in range(repeat_count):
            for name, seconds in timings.items():
                if repeat < slow_repeat_count or warmup_seconds[name] < MAX_REPEATED_SECONDS:
                    seconds.append(measure_seconds(functions[name], case.call_count))
    medians = {
        name: 1000 * statistics.median(seconds or [warmup_seconds[name]])
        for name, seconds in timings.items()
    }
    milliseconds = medians.pop(PACKAGE_NAME)
    return [
        {
            "job": case.job,
            "baseline": name.replace("#", ", "),
            f"{PACKAGE_NAME} (ms)": milliseconds,
            "baseline (ms)": baseline,
            "ratio": milliseconds / baseline,
            "added memory (MB)": f"{memory[PACKAGE_NAME]:.0f} / {memory[name]:.0f}",
            "max difference": compare_outputs(case, name, outputs[PACKAGE_NAME], outputs[name]),
            **(
                {"overhead (ms)": f"{milliseconds - baseline:.2f}"} if case.reports_overhead else {}
            ),
        }
        for name, baseline in medians.items()
    ]
