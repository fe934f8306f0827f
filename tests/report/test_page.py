import base64
import hashlib
import re
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest

from drgrpo.audit.export import MOST_BYTES, PAGE_COMPLETIONS
from drgrpo.records import provenance
from drgrpo.records.outcome import Outcome
from drgrpo.records.record import read_run
from drgrpo.report import plots
from drgrpo.report.labels import number
from drgrpo.report.page import render
from drgrpo.report.results import Results


class Page(HTMLParser):
    """A report as a browser takes it in: its text, and its elements with their attributes."""

    def __init__(self, run):
        super().__init__()
        self.source = (run / "report/report.html").read_text(encoding="utf-8")
        self.elements, self.pieces = [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def test_a_completion_holding_a_script_shows_as_text(run, made_up):
    page = Page(run)
    assert page.text.count(made_up.script) == 3  # before, after and a training sample
    assert "cannot trace <raw launch>" in page.text
    (script,) = re.findall(r"<script>(.*?)</script>", page.source, re.DOTALL)
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert any(
        f"script-src 'sha256-{allowed}'" in meta.get("content", "") for meta in page.all("meta")
    )


def test_the_page_needs_no_other_file(run):
    page = Page(run)
    ids = {f"#{attributes['id']}" for attributes in page.all("h2")}
    assert {attributes["href"] for _, attributes in page.elements if "href" in attributes} == ids
    sources = [attributes["src"] for _, attributes in page.elements if "src" in attributes]
    assert sources and all(source.startswith("data:image/") for source in sources)


@pytest.fixture(scope="module")
def fullest_page():
    """Of a run with every workload and peer."""
    folder = Path(__file__).parents[2] / "results/reference"
    records = read_run(folder / "article") | read_run(folder)
    return render(Results(folder, records), max(PAGE_COMPLETIONS))


def test_the_fullest_page_fits_in_an_export(fullest_page):
    assert len(fullest_page.encode()) <= MOST_BYTES


def test_the_page_opens_with_what_was_learned(fullest_page):
    body = fullest_page.partition("</nav>")[2]
    order = ("Test accuracy", "minutes", "Peak memory", 'id="learning"', 'id="findings"', "Rollout")
    assert sorted(order, key=body.index) == list(order)


def test_a_step_is_set_against_the_faster_way_to_run_trl(fullest_page):
    assert set(re.findall(r"× the speed of (TRL[^<]*)", fullest_page)) == {"TRL with vLLM"}


def test_the_page_shows_figures_spreads_ratios_and_intervals(run):
    text = Page(run).text
    for expected in (
        "PyTorch in a CUDA graph 2.00 1.80–3.00 (3) 4.00×",
        "4.00× the speed of PyTorch in a CUDA graph",
        "drgrpo, small 2.000 0.100 – 1.000",
        "random weights in Qwen2.5-0.5B's shape",
        "gate_up 24 150 100% 1.50×",
        "Lenient, % 25.0 (11.2 to 46.9) 50.0 (29.9 to 70.1) +25.0",
        "Training reward 0.17 → 0.65",
        "Better formatting gave at most 0.0 points",
        "verify_kernels was skipped: no CUDA GPU here",
        "Training time 1.0 minutes 30 steps on Made-up GPU",
    ):
        assert expected in text
    changes = [details.get("data-change") for details in Page(run).all("details")]
    assert (changes.count("now right"), changes.count("still right")) == (5, 5)
    for name in ("ladder.png", "learning.png"):
        assert (run / "report" / name).read_bytes().startswith(b"\x89PNG")


def test_a_run_of_skipped_stages_says_why_and_has_no_plot(made_up):
    run = Path("results/made-up")
    made_up.stage("time_fused", Outcome(skipped="kernels=<torch> was asked for"))
    made_up.report()

    page = Page(run)
    assert "time_fused was skipped: kernels=<torch> was asked for" in page.text
    assert [each["id"] for each in page.all("h2")] == ["ladder", "provenance"]
    assert [each.get("class") for each in page.all("p")].count("absent") == 1
    assert not page.all("img")
    assert not list(run.glob("report/*.png"))


def test_a_timing_that_did_not_fit_is_named(made_up):
    skipped = {"system": "stock_graph", "workload": "wide", "reason": "it does not fit this card"}
    made_up.stage("time_baseline", Outcome(details={"skipped_timings": [skipped]}))
    made_up.report()
    text = Page(Path("results/made-up")).text
    assert "PyTorch in a CUDA graph at wide was skipped: it does not fit this card" in text


def test_a_run_with_no_grades_plots_its_lengths_and_no_accuracy():
    metrics = [{"step": 1, "reward": 0.5, "length": 9.0, "gradient_norm": 2, "learning_rate": 1}]
    charts = plots.learning(SimpleNamespace(config={"steps": 1}, functions=[], metrics=metrics))
    assert [chart.title for chart in charts] == [
        "Training reward",
        "Completion length, tokens",
        "Gradient norm, before clipping",
        "Learning rate",
    ]
    assert "image/svg" in charts[1].as_uri()


def test_figures_from_two_cards_are_never_compared(made_up, monkeypatch):
    run = Path("results/made-up")
    made_up.timings("time_fused", {"drgrpo": 0.5})
    monkeypatch.setattr(provenance, "gpu_name", lambda: "Slower GPU")
    made_up.timings("time_baseline", {"stock_graph": 2.0})
    made_up.report()

    assert list(Results(run, read_run(run)).figures("rollout")["small"]) == ["drgrpo"]
    text = Page(run).text
    assert "PyTorch in a CUDA graph (Slower GPU) 2.00" in text
    assert "4.00×" not in text


@pytest.mark.parametrize(
    ("value", "shown"),
    [(0.6351, "0.635"), (9.999, "10.0"), (1583.2, "1,583"), (0.0, "0"), (3, "3"), (None, "–")],
)
def test_numbers_show_three_digits(value, shown):
    assert number(value) == shown
