"""Print a benchmark's tables, and write the CSV files that the docs include."""

import warnings
from pathlib import Path

import pandas as pd


def add_output_argument(parser):
    """Add the option --out, which `report_table` reads."""
    parser.add_argument("--out", type=Path, help="also write each table to this directory, as CSV")


def suppress_warnings():
    """Ignore the warnings that estimators and baselines emit on every fit."""
    warnings.simplefilter("ignore")


def report_table(args, name, table, float_format="{:.2f}"):
    """Print a DataFrame and, with --out, write it to `name`.csv."""
    table = table.reset_index() if any(table.index.names) else table
    print(f"\n{name}\n{table.to_string(index=False, float_format=float_format.format)}", flush=True)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        table.to_csv(args.out / f"{name}.csv", index=False, float_format=float_format.format)


def aggregate_records(records, keys):
    """Return "mean ± standard deviation" of each metric, over the records with equal `keys`."""
    groups = pd.DataFrame(records).groupby(keys, sort=False)
    text = groups.mean().map("{:.2f}".format) + groups.std().map(" ± {:.2f}".format)
    return text.replace({"nan ± nan": "", " ± nan": ""}, regex=True)
