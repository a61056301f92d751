import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.bundle.records import load
from pipeline.bundle.report import Report
from pipeline.report.charts import round_steps
from pipeline.report.page import write_page


@pytest.fixture
def render(built, tmp_path):
    def render(report):
        write_page(tmp_path / "report.html", load(Report, report), built.manifest)
        return (tmp_path / "report.html").read_text("utf-8")

    return render


def rows(page):
    cells = (re.findall(r"<td.*?>(.*?)</td>", row, re.S) for row in re.findall(r"<tr>(.*?)</tr>", page, re.S))
    return [list(filter(None, (re.sub("<.*?>", "", cell) for cell in row))) for row in cells]


def tags(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, *dict(attributes)))
    parser.feed(page)
    return found


def test_time_is_shown_by_stage_kind_and_kernel(render, timed):
    found = rows(render(timed))
    assert ["layers.0 \N{MULTIPLICATION SIGN}2", "700.0", "70.0%", "3.5x"] in found
    assert ["gelu \N{MULTIPLICATION SIGN}3", "900.0", "90.0%", "3.0x"] in found
    assert ["layers.0.b", "gelu", "fp16", "400.0", "40.0%", "4.0x", "100.0", "-"] in found
    assert ["__myl_0", "100.0", "10.0%", "-", "-", "-"] in found
    assert ["layers.0.a", "gelu", "fp16", "plugin"] in found


def test_the_charts_plot_the_sweep(render, timed):
    latency, throughput, _ = (
        [tuple(map(float, pair.split(","))) for pair in points.split()]
        for points in re.findall('points="(.*?)"', render(timed))
    )
    (x1, y1), (x2, y2), (x4, y4) = latency
    assert x2 - x1 == pytest.approx(x4 - x2, abs=0.2) and (y1 - y2) / (y1 - y4) == pytest.approx(0.25, abs=0.01)
    (_, y1), (_, y2), (_, y4) = throughput
    assert (y1 - y2) / (y1 - y4) == pytest.approx(0.6, abs=0.01)


def test_a_static_build_with_exact_or_broken_results_has_tables_and_no_charts(render, timed):
    timed["profile"]["sweep"] = []
    for op, error in zip(timed["error_by_op"]["ops"], (0, None, 0), strict=True):
        op["relative_error"] = error
    page = render(timed)
    assert "<svg" not in page and ["layers.0.a", "gelu", "fp16", "inf"] in rows(page) and "p99 ms" in page


def test_the_page_needs_nothing_else_and_text_stays_text(render, timed):
    evil = "\"'></title></pre></svg><script src=//x>{{ 7 * 7 }}"

    def marked(tree, mark):
        if isinstance(tree, dict):
            return {key: value if key in ("verified", "mode") else marked(value, mark) for key, value in tree.items()}
        if isinstance(tree, list):
            return [marked(item, mark) for item in tree]
        return tree + mark if isinstance(tree, str) else tree

    trial = {"label": "a", "families": {"mlp": "plugin"}, "ms": 1, "outcome": "1 ms"}
    timed["impl_search"] = {"plugins": [], "kept": "a", "trials": [trial]}
    timed["raised"] = {"stem": "fp32"}
    page = render(marked(timed, evil))
    assert evil in html.unescape(page) and tags(page) == tags(render(marked(timed, "a" * len(evil))))
    assert not {"script", "link", "img", "src", "href"} & {word for tag in tags(page) for word in tag}
    assert "url(" not in page and "(kept)" in page


def test_the_config_on_the_page_builds_the_same_engine_and_is_never_stale(built, tmp_path):
    def shown(bundle):
        page = (bundle.path / "report.html").read_text("utf-8")
        return html.unescape(re.search('<pre id="config">(.*)</pre>', page, re.S)[1])

    (tmp_path / "model.yaml").write_text(shown(built))
    again = pipeline.build(tmp_path / "model.yaml", out=tmp_path / "out", check=False)
    assert again.manifest.fingerprint == built.manifest.fingerprint
    assert "unused: 7" in shown(pipeline.build(tmp_path / "model.yaml", {"params.unused": 7}, again.path, check=False))


@settings(max_examples=300)
@given(st.floats(1e-6, 1e12))
def test_an_axis_holds_its_largest_value_in_a_few_steps(top):
    steps = round_steps(top)
    assert steps[0] == 0 and steps[-2] < top <= steps[-1] * (1 + 1e-8) and 3 <= len(steps) <= 6
