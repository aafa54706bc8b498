"""Default MCA beside the average of the same networks."""

import pandas as pd

import posthoc_uq as uq
from benchmarks import datasets
from benchmarks.papers.mca import ARCHITECTURES, compute_metrics, load_pool
from benchmarks.quality.cases import create_case_parser
from benchmarks.quality.defaults import split_data
from benchmarks.tables import report_table, suppress_warnings


def main():
    parser = create_case_parser(__doc__)
    parser.set_defaults(cases=list(ARCHITECTURES), epochs=None)
    parser.add_argument("--pool", type=int, default=3, help="LeNets per dataset")
    args = parser.parse_args()
    suppress_warnings()
    rows = []
    for dataset in args.cases:
        pool = load_pool(args, dataset, ARCHITECTURES[dataset])
        members = [uq.Backbone(model, cache=args.cache) for model in pool]
        fit_data, test_data = split_data(*datasets.load_dataset(args, dataset))
        for name, clf in {
            "ensemble": uq.EnsembleClassifier(members),
            "MCA": uq.MCAClassifier(members),
            "MCA, align=False": uq.MCAClassifier(members, align=False),
        }.items():
            row = compute_metrics(clf.fit(*fit_data), *test_data)
            rows.append({"data": dataset, "method": name, **row})
    report_table(args, "ensembles", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
