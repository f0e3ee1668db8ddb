"""`sennit report`."""

import json
import re
import shutil
import subprocess

import pytest
import torch
import transformers

from runs import column, command, write_inputs
from sennit.cli import main
from sennit.core.phases import STEP_PHASES
from sennit.report.charts import draw
from sennit.report.findings import find
from sennit.report.history import MOST_SPANS, History

TITLES = ["Loss", "Gradient norm", "Speed", "Compute", "Peak memory", "Exposed wait", "Expert load by layer"]
TITLES += ["Expert load over time", "Idle experts", "Dropped tokens", "Balance of the ranks", "Where the time goes"]
HOSTILE = "<script>alert(1)<script> & <img src=x>"
INSPECTOR = """<iframe src="report.html" width=1200 height=900 onload="
const page = this.contentWindow, charts = [...page.document.querySelectorAll('svg')];
const drawn = svg => [...svg.querySelectorAll('path, image')].filter(each => each.getBoundingClientRect().width > 20);
document.body.textContent = JSON.stringify({
  charts: charts.map(svg => [svg.getBoundingClientRect().width, drawn(svg).length]),
  requests: page.performance.getEntriesByType('resource').length,
  injected: page.document.querySelectorAll('script, img').length,
})"></iframe>"""


@pytest.fixture(scope="module")
def collapsed_run(tmp_path_factory):
    """The second layer's router is zero and frozen, so every token takes the same two experts."""
    inputs = write_inputs(tmp_path_factory.mktemp("report"))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(inputs / "model"))
    model.model.layers[1].mlp.gate.weight.detach().zero_()
    model.save_pretrained(inputs / "model")
    flags = "--nproc", "2", "--ep", "2", "--trainable", "experts|lm_head|<img src=x>"
    assert main(command(inputs, inputs / HOSTILE, *flags)) == 0
    assert main(["report", str(inputs / HOSTILE)]) == 0
    return inputs / HOSTILE


def test_a_forced_collapse_is_flagged_and_names_stay_text(collapsed_run):
    page = (collapsed_run / "report.html").read_text()
    assert re.search("<li.*?>(.*)", page)[1].startswith("<b>Routing has collapsed in MoE layer 1. In layer 1, 2 of 8")
    assert re.findall("<figcaption><b>(.*?)</b>", page) == TITLES
    assert "<script" not in page and "<img" not in page and page.count("&lt;img src=x&gt;") >= 3


def test_each_step_has_its_phases(collapsed_run):
    seconds = column(collapsed_run, "seconds")
    assert all(set(line) >= {"data", "forward", "backward", "sync", "update"} for line in seconds)
    assert all(value > 0 for line in seconds for value in line.values()) and len(seconds) == 6


def test_each_step_has_its_tflops_its_peak_memory_and_a_wait_within_its_phases(collapsed_run):
    peaks, tflops = column(collapsed_run, "peak_memory_bytes"), column(collapsed_run, "tflops_per_rank")
    assert len(peaks) == len(tflops) == 6 and min(tflops) > 0
    assert peaks == sorted(peaks) and 2**26 < peaks[0] < 2**34
    assert all(0 < line["wait"] < sum(map(line.get, STEP_PHASES)) for line in column(collapsed_run, "seconds"))


def test_the_wait_is_not_counted_as_a_phase(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(lines(2, seconds=lambda n: {"forward": 3, "sync": 1, "save": 4, "wait": 2}))
    history = History.read(tmp_path / "metrics.jsonl")
    assert history.seconds == {"forward": 6, "sync": 2, "save": 8} and history.series["wait_share"] == {1: 0.5, 2: 0.5}


def test_metrics_without_tflops_memory_or_wait_get_no_such_charts(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0, "seconds": {"forward": 1}}\n')
    charts = draw(History.read(tmp_path / "metrics.jsonl"))
    assert [chart.title for chart in charts] == ["Loss", "Gradient norm", "Speed", "Where the time goes"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_charts_with_no_network(collapsed_run, tmp_path):
    shutil.copy(collapsed_run / "report.html", tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-proxy-server"
    flags = "--headless", "--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"
    line = ["chromium", *flags, *offline, "--dump-dom", (tmp_path / "inspector.html").as_uri()]
    seen = json.loads(re.search("{.*}", subprocess.run(line, capture_output=True, text=True, timeout=120).stdout)[0])
    assert len(seen["charts"]) == len(TITLES) and all(width > 300 and parts > 3 for width, parts in seen["charts"])
    assert seen["requests"] == seen["injected"] == 0


def lines(count=20, **changes):
    healthy = {"grad_norm": 1.0, "tokens_per_expert": [[5, 6, 4, 5]], "tokens_per_rank": [[11, 9]], "dropped": 0.0}
    steps = range(1, count + 1)
    rows = [healthy | {"step": n, "loss": 1 / n} | {key: value(n) for key, value in changes.items()} for n in steps]
    return "".join(json.dumps(row) + "\n" for row in rows)


def problems(folder, text):
    (folder / "metrics.jsonl").write_text(text)
    return [finding.text for finding in find(History.read(folder / "metrics.jsonl")) if finding.advice]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"tokens_per_expert": lambda n: [[10, 10, 0, 0] if n > 15 else [5, 5, 5, 5]]}, "collapsed in MoE layer 0"),
        ({"tokens_per_expert": lambda n: [[7, 7, 6, 0]]}, "Idle experts: 1"),
        ({"tokens_per_rank": lambda n: [[15, 5]]}, "1.50 times the mean"),
        ({"dropped": lambda n: 0.05}, "drops 5.0%"),
        ({"loss": lambda n: n}, "The loss went from 1.500"),
        ({"held_out_loss": lambda n: abs(n - 10) + 1}, "held-out loss went from 10.000 to 11.000"),
        ({"grad_norm": lambda n: 50 if n == 9 else 1}, "at step 9"),
        ({"skipped": lambda n: n == 3, "grad_norm": lambda n: None if n == 3 else 1}, "not finite: 1"),
        ({"seconds": lambda n: {"forward": 1, "save": 1}}, '50% of the time goes to "save"'),
        ({"seconds": lambda n: {"forward": 2, "backward": 2, "wait": 1}}, "during 25% of a step"),
    ],
)
def test_each_problem_is_found_alone(tmp_path, changes, expected):
    (found,) = problems(tmp_path, lines(**changes))
    assert expected in found


def test_a_half_written_last_line_is_no_problem_and_a_damaged_one_is_named(tmp_path):
    assert problems(tmp_path, "\ufeff" + lines().replace("\n", "\r\n\n") + '{"step": 21, "lo') == []
    assert main(["report", str(tmp_path)]) == 0 and "after step 20" in (tmp_path / "report.html").read_text()
    assert problems(tmp_path, "[1]\n" + lines()) == ["Some lines of the metrics are damaged and left out: 1."]


def test_a_long_run_keeps_few_spans_and_all_tokens(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(lines(1500))
    spans = History.read(tmp_path / "metrics.jsonl").spans
    assert len(spans) <= MOST_SPANS and sum(span.layers[0].sum() for span in spans) == 20 * 1500


def test_mistakes_are_named(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1 and "has no metrics.jsonl" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "lo')
    assert main(["report", str(tmp_path)]) == 1 and "no whole step" in capsys.readouterr().err
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "metrics.jsonl")]) == 1
    assert "is not a report" in capsys.readouterr().err
