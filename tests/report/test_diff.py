import copy
import json

import pytest

import pipeline
from pipeline.report.diff import Allowance, Change, diff_builds
from tests.harness import cli


@pytest.fixture
def pair(timed, tmp_path):
    def pair(change):
        changed = copy.deepcopy(timed)
        change(changed)
        for name, report in (("a.json", timed), ("b.json", changed)):
            (tmp_path / name).write_text(json.dumps(report))
        return tmp_path / "a.json", tmp_path / "b.json"

    return pair


def scale(key, factor):
    def change(report):
        point = report["profile"]["shapes"][2]
        (point if key in point else report["verification"]["cases"][0]["outputs"]["layers.0.b"])[key] *= factor

    return change


def other_shapes(report):
    for point in [*report["profile"]["shapes"], *report["profile"]["sweep"]]:
        point["dims"]["batch"] += 100


@pytest.mark.parametrize(
    ("change", "regression"),
    [
        (lambda report: None, None),
        (scale("median_ms", 1.07), None),
        (scale("median_ms", 0.5), None),
        (scale("median_ms", 1.09), "latency (batch=4) went from 2 to 2.18 ms"),
        (scale("device_memory_bytes", 2), "memory (batch=4) went from 4 to 8 MiB"),
        (scale("relative_error", 10), "relative error (layers.0.b) went"),
        (lambda report: report.update(verified="simulated"), "verified went from gpu to simulated"),
        (lambda report: report.update(profile=None), "B was not"),
        (lambda report: report.update(verification=None), "no verified output 'layers.0.b'"),
        (lambda report: report["profile"].update(device="Another"), "timed on Test GPU, and B on Another"),
        (other_shapes, "no shape in common"),
    ],
)
def test_what_counts_as_a_regression(pair, change, regression):
    found = diff_builds(*pair(change), Allowance(8, 5, 25)).regressions
    assert len(found) == bool(regression) and all(regression in text for text in found)


def test_only_a_check_fails_the_job(pair):
    slower = pair(scale("median_ms", 1.5))
    shown = cli("diff", *slower)
    assert shown.returncode == 0 and "+50.0%  REGRESSION" in shown.stdout
    assert cli("diff", *slower, "--check", "--max-latency", "60").returncode == 0
    checked = cli("diff", *slower, "--check", "--json")
    result = json.loads(checked.stdout)
    assert checked.returncode == result["error"]["exit_code"] == 1
    assert [(one["of"], one["after"]) for one in result["figures"] if one["regressed"]] == [("batch=4", 3)]


def test_two_real_bundles(built, tmp_path):
    coarse = pipeline.build(built.path.with_name("model.yaml"), {"ops.stem.precision": "bf16"}, tmp_path / "out")
    found = diff_builds(built.path, coarse.path, Allowance(1000, 1000, 25))
    assert Change("config", "ops.stem.precision", None, "bf16") in found.changes
    assert Change("op", "stem", "gelu fp16 plugin", "gelu bf16 plugin") in found.changes
    assert [text.split(" went")[0] for text in found.regressions] == ["relative error (layers.0.b)"]
    assert not diff_builds(built.path, built.path, Allowance(0, 0, 0)).regressions


@pytest.mark.parametrize("text", [None, "", "[]", '{"backend": "cuda"}', "[" * 100_000], ids=lambda text: str(text)[:9])
def test_what_is_not_a_report_is_refused(built, tmp_path, text):
    if text is not None:
        (tmp_path / "report.json").write_text(text)
    with pytest.raises(pipeline.InputError, match=r"report\.json"):
        diff_builds(built.path, tmp_path, Allowance(8, 5, 25))


def test_a_limit_or_a_time_that_is_not_a_number_cannot_pass(pair):
    with pytest.raises(pipeline.InputError, match="--max-latency"):
        diff_builds(*pair(lambda report: None), Allowance(float("nan"), 5, 25))
    with pytest.raises(pipeline.InputError, match="median_ms"):
        diff_builds(*pair(scale("median_ms", float("nan"))), Allowance(8, 5, 25))
