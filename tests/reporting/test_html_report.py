"""The HTML report, in a real browser."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import posthoc_uq as uq
from tests.support import NOISE, PIXELS, PREPROCESS, Y, create_network, write_image_directory

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    names = np.array([f"{digit}{MARKUP}" for digit in range(10)])[Y]
    write_image_directory(directory / "test", PIXELS[400:], names[400:])
    backbone = uq.Backbone(create_network(), preprocess=PREPROCESS)
    result = uq.compare(
        backbone, (PIXELS[:400], names[:400]), directory / "test", ood={MARKUP: NOISE}
    )
    result.to_html(directory / "report.html")
    return directory / "report.html"


def test_names_are_escaped_and_absolute_paths_are_omitted(report_path):
    text = report_path.read_text("utf-8")
    assert MARKUP not in text and "&lt;img src=x" in text and str(report_path.parent) not in text


@pytest.mark.parametrize("width", [1280, 360])
def test_page_renders_offline_at_each_viewport_width(report_path, width):
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        page, requests = (
            browser.new_page(viewport={"width": width, "height": 800}, offline=True),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report_path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [report_path.as_uri()]
        answer = page.locator("#answer")
        assert answer.inner_text().startswith("Use ") and "automate" in answer.inner_text()
        assert answer.bounding_box()["y"] < 200
        assert page.locator("#methods tbody tr").count() >= 9
        assert MARKUP in page.locator("#misclassified figcaption").first.inner_text()
        assert page.locator("#uncertain img").count() == 18
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


def test_reporting_imports_matplotlib_only_when_it_plots():
    code = "import sys, posthoc_uq.reporting; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
