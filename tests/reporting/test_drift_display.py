"""The data that DriftDisplay plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import posthoc_uq as uq
from posthoc_uq._utils.exceptions import InvalidInputError

RESULTS = [
    uq.DriftResult(p_value, p_value <= 0.01, None, accuracy, np.ones(1), count, count)
    for p_value, accuracy, count in [(1, 0.9, 100), (0.1, 0.8, 150), (1e-3, 0.7, 400), (0, 0, 500)]
]


def test_display_plots_evidence_accuracy_threshold_and_first_alarm():
    figure, ax = plt.subplots()
    display = uq.DriftDisplay.from_results(RESULTS, false_alarm_rate=0.01, ax=ax)
    evidence, threshold, alarm = ax.lines
    np.testing.assert_allclose(evidence.get_xydata(), [[100, 0], [150, 1], [400, 3], [500, 12]])
    np.testing.assert_allclose(display.accuracy_ax_.lines[0].get_ydata(), [90, 80, 70, 0])
    assert (threshold.get_ydata()[0], alarm.get_xdata()[0]) == (2, 400)
    plt.close(figure)


def test_display_without_alarm_has_no_legend():
    display = uq.DriftDisplay.from_results(RESULTS[:2])
    assert display.first_alarm is None and display.ax_.get_legend() is None
    plt.close(display.figure_)


@pytest.mark.parametrize("results", [[], RESULTS[::-1]])
def test_results_must_be_of_one_stream(results):
    with pytest.raises(InvalidInputError, match="increasing n_samples"):
        uq.DriftDisplay(results)
