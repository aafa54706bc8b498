"""The time per image: in one process, on local workers, on Dask, and from a cache directory."""

import tempfile

import dask
import joblib
import pandas as pd
import torch
from dask.distributed import Client

import posthoc_uq as uq
from benchmarks import datasets
from benchmarks.speed.harness import measure_seconds
from benchmarks.tables import report_table, suppress_warnings

CLUSTER_OPTIONS = {
    "n_workers": 2,
    "threads_per_worker": 1,
    "host": "127.0.0.1",
    "dashboard_address": None,
}
NO_MALLOC_TRIM = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


def main():
    parser = datasets.create_data_parser(__doc__)
    parser.add_argument("--model", default="resnet18")
    args = parser.parse_args()
    suppress_warnings()
    paths, milliseconds = uq.as_xy(args.data / "photos")[0], {}

    def record_time(title, **options):
        backbone = uq.Backbone(args.model, **{"cache": False, "progress": False, **options})
        clf = uq.SDCClassifier(backbone, epochs=0).fit(paths[:128])  # Starts the workers.
        if options.get("cache"):
            clf.assess(paths)
        milliseconds[title] = 1000 * measure_seconds(lambda: clf.assess(paths)) / len(paths)

    record_time(f"1 process, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as cache_directory:
        record_time("warm disk cache", cache=cache_directory)
    torch.set_num_threads(1)
    record_time("1 process, 1 thread")
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        record_time("2 local workers, 1 thread each", n_jobs=2)
    # This cluster is first, because a cluster leaves its settings in this process's environment.
    with dask.config.set(NO_MALLOC_TRIM), Client(**CLUSTER_OPTIONS), joblib.parallel_config("dask"):
        record_time("Dask, 2 workers, 1 thread each, no malloc trimming", n_jobs=2)
    with Client(**CLUSTER_OPTIONS) as client:
        with joblib.parallel_config("dask"):
            record_time("Dask, 2 workers, 1 thread each", n_jobs=2)
        # joblib bypasses a cluster with one thread, so restrict this one to its first worker.
        with joblib.parallel_config("dask", workers=list(client.nthreads())[:1]):
            record_time("Dask, 1 worker, 1 thread", n_jobs=2)
    table = pd.DataFrame({"ms per image": milliseconds}).rename_axis("configuration")
    table["hours per million images"] = table["ms per image"] / 3.6
    report_table(args, "workers", table)


if __name__ == "__main__":
    main()
