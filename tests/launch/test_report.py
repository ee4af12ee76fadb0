"""`tandem report`, on real runs and on files that no run would write."""

import json
import math
import re
from html.parser import HTMLParser

import pytest
from conftest import BIN, read_metrics, run_alone

TAGS = (
    "html|head|meta|title|style|body|h1|h2|p|dl|dt|dd|div|main|figure|figcaption|span|i|b|input|"
    "label|svg|g|path|text|polyline|polygon|circle|rect"
)


class Element:
    def __init__(self, tag, attributes, parent):
        self.tag, self.attributes, self.parent = tag, dict(attributes), parent
        self.children, self.text = [], ""

    def find(self, tag=None, **attributes):
        found = []
        for child in self.children:
            if tag in (None, child.tag) and attributes.items() <= child.attributes.items():
                found.append(child)
            found += child.find(tag, **attributes)
        return found


class Page(HTMLParser):
    """Checks that the page is well formed, and that it can neither run nor fetch anything."""

    def __init__(self, path):
        super().__init__()
        self.root = self.open = Element("", [], None)
        self.html = path.read_text(errors="replace")
        self.feed(self.html)
        assert self.open is self.root
        assert not re.search(r"url\(|@import", self.root.find("style")[0].text)

    def handle_starttag(self, tag, attributes):
        assert re.fullmatch(TAGS, tag)
        for name, value in attributes:
            assert not re.match("on|src|href", name)
            assert not re.search(r"\b(nan|inf)\b", value or "")
        element = Element(tag, attributes, self.open)
        self.open.children.append(element)
        if tag not in ("meta", "input"):
            self.open = element

    def handle_endtag(self, tag):
        assert self.open.tag == tag
        self.open = self.open.parent

    def handle_data(self, data):
        self.open.text += data

    def figures(self):
        pairs = zip(self.root.find("dt"), self.root.find("dd"), strict=True)
        return {name.text: figure.text for name, figure in pairs}

    def chart(self, title):
        (chart,) = self.root.find("svg", **{"aria-label": title})
        return chart

    def lanes(self):
        names, lanes = (self.root.find(**{"class": each})[0] for each in ("names", "lanes"))
        rows = [each for each in lanes.children if "lane" in each.attributes["class"]]
        return {name.text: row.children for name, row in zip(names.children, rows, strict=True)}


def plotted(chart, shape="polyline"):
    """The heights of each shape's points, read off the chart's own axis."""
    rules = chart.find(**{"class": "rule"})
    bottom, top = (float(re.split("[ H]", rules[i].attributes["d"])[1]) for i in (0, -1))
    low, high = (float(chart.find(**{"class": "y"})[i].text) for i in (0, -1))
    return [
        [
            low + (high - low) * (float(point.split(",")[1]) - bottom) / (top - bottom)
            for point in each.attributes["points"].split()
        ]
        for each in chart.find(shape)
    ]


def write_metrics(folder, lines, tail=""):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + tail)


def span(name, kind, thread, start, length, **arguments):
    place = {"ph": "X", "pid": 0, "tid": thread, "ts": start, "dur": length}
    return place | {"name": name, "cat": kind, "args": arguments}


def report(folder):
    outcome = run_alone(BIN / "tandem", "report", folder)
    assert (outcome.status, outcome.out) == (0, f"{folder / 'report.html'}\n"), outcome.err
    return Page(folder / "report.html")


def test_a_run_is_drawn_with_its_losses_streams_and_buffers(job, tmp_path):
    flags = ("--device", "cpu", "--seq-len", 16, "--global-batch", 4, "--steps", 8)
    assert job(2, "tandem-lm", *flags, "--data", __file__, "--out", tmp_path).status == 0
    page, lines = report(tmp_path), read_metrics(tmp_path)

    training, validation = plotted(page.chart("Loss"))
    assert training == pytest.approx([line["loss"] for line in lines], abs=0.005)
    assert validation == pytest.approx([lines[-1]["val_loss"]], abs=0.005)
    assert len(page.chart("Throughput").find("circle")) == 8
    memory = [line["peak_rss_mib"] for line in lines]
    assert plotted(page.chart("Peak memory of a rank, MiB")) == [pytest.approx(memory, rel=0.01)]
    kinds = {name: {each.attributes["class"] for each in row} for name, row in page.lanes().items()}
    assert kinds["compute"] >= {"forward", "backward", "update"}
    assert kinds["communication"] >= {"gather", "reduce"}
    assert kinds["weights 1"] == kinds["weights 2"] == {"gather", "forward", "backward"}
    assert kinds["gradients 1"] == kinds["gradients 2"] == {"backward", "reduce"}


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(tmp_path):
    lines = [{"step": step, "loss": 2.0, "images_per_s": 12500} for step in range(1, 100_001)]
    lines[54_321]["loss"] = 9
    lines[-1]["val_accuracy"] = 0.75
    write_metrics(tmp_path, lines)
    page = report(tmp_path)
    assert len(page.html) < 200_000
    assert max(plotted(page.chart("Loss"), "polygon")[0]) == pytest.approx(9, abs=0.01)
    assert plotted(page.chart("Validation accuracy")) == [[pytest.approx(0.75, abs=0.001)]]
    assert page.figures()["median images_per_s"] == "12.5k"
    assert "No timeline" in page.html


def test_nulls_break_the_line_and_a_cut_line_is_reported(tmp_path):
    losses = [5, 4, None, 3, 2, None]
    lines = [
        {"step": step, "loss": loss, "grad_norm": None, "skipped": loss is None, "lr": 1e308}
        for step, loss in enumerate(losses, 1)
    ]
    write_metrics(tmp_path, [{"step": 2, "loss": 100}, *lines], '{"step": 7, "lo')
    page = report(tmp_path)
    assert plotted(page.chart("Loss")) == [pytest.approx(x, abs=0.01) for x in ([5, 4], [3, 2])]
    assert len(page.chart("Gradient norm").find(**{"class": "null"})) == 6
    assert page.figures() == {"last loss": "not finite"}
    assert "2 of them skipped" in page.html
    assert "1 line(s) of metrics.jsonl are damaged" in page.html


@pytest.mark.parametrize("value", [0, -3.5, 1e-12, math.pi * 1e9])
def test_a_single_step_is_drawn(tmp_path, value):
    write_metrics(tmp_path, [{"step": 0, "val_loss": value}])
    assert len(report(tmp_path).chart("Loss").find("circle")) == 1


def test_a_wait_for_an_all_to_all_does_not_shorten_its_units_backward(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    events = [
        span("layers.7", "backward", 0, 0, 4000),
        span("for all_to_all", "wait", 0, 1000, 1000),
        span("all_to_all", "collective", 1, 1000, 1000),
    ]
    (tmp_path / "timeline.json").write_text(json.dumps({"traceEvents": events}))
    lanes = report(tmp_path).lanes()
    assert lanes["compute"][0].attributes["style"] == "left:0.000%;width:100.000%"
    assert lanes["communication"][0].attributes["class"] == "collective"


def test_spans_lie_where_their_times_say_on_their_stream_and_buffers(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    events = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": 0, "args": {"name": "compute"}},
        span("layers.7", "gather", 1, 5000, 1000, weight_buffer=2),
        span("layers.7", "backward", 0, 6000, 3000, weight_buffer=2, gradient_buffer=1),
        span("for a reduction", "wait", 0, 6000, 1000),
        span("batch", "load", 2, 7000, 400),
        span("of another rank", "forward", 0, 0, 90_000) | {"pid": 1},
    ]
    (tmp_path / "timeline.json").write_text(json.dumps({"traceEvents": events}))
    gather, backward = "left:0.000%;width:25.000%", "left:50.000%;width:50.000%"
    lanes = report(tmp_path).lanes()
    assert {name: {each.attributes["style"] for each in row} for name, row in lanes.items()} == {
        "compute": {"left:25.000%;width:25.000%", backward},
        "communication": {gather},
        "loader 0": {"left:50.000%;width:10.000%"},
        "weights 2": {gather, backward},
        "gradients 1": {backward},
    }


def test_an_offloaded_run_is_drawn_with_its_transfers_and_their_buffers(job, tmp_path):
    flags = ("--device", "cpu", "--seq-len", 16, "--global-batch", 4, "--steps", 8)
    flags += ("--offload", "optimizer", "--data", __file__, "--out", tmp_path)
    assert job(2, "tandem-lm", *flags).status == 0
    lanes = report(tmp_path).lanes()
    kinds = {name: {each.attributes["class"] for each in row} for name, row in lanes.items()}
    assert (kinds["upload"], kinds["download"]) == ({"upload"}, {"download"})
    assert kinds["compute"] >= {"update", "chunk"}
    # Loaders' lanes are numbered in the order in which their threads happen to record a span.
    waiting = [name for name, found in kinds.items() if "data-wait" in found]
    assert [name.split()[0] for name in waiting] == ["loader"]
    for buffer in range(3):
        assert kinds[f"offload {buffer}"] == {"upload", "chunk", "download"}


def test_of_several_steps_the_first_is_drawn(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    events = [
        span(name, kind, 0, start, length)
        for start in (0, 4000)
        for name, kind, length in (("layers.0", "forward", 1000), ("step", "step", 4000))
    ]
    (tmp_path / "timeline.json").write_text(json.dumps({"traceEvents": events}))
    drawn = [each.attributes["style"] for each in report(tmp_path).lanes()["compute"]]
    assert drawn == ["left:0.000%;width:100.000%", "left:0.000%;width:25.000%"]


def test_names_stay_text(tmp_path):
    name = "<img src=x> 'a' \"b\" &amp; é"
    folder = tmp_path / name
    folder.mkdir()
    write_metrics(folder, [{"step": 1, f"val_{name}": 1, f"{name}_per_s": 2}])
    naming = {"ph": "M", "name": "thread_name", "pid": 0, "tid": 0, "args": {"name": name}}
    (folder / "timeline.json").write_text(
        json.dumps({"traceEvents": [naming, span(name, name, 0, 0, 1000)]})
    )
    page = report(folder)
    assert page.root.find("h1")[0].text == name
    assert page.figures() == {f"last val_{name}": "1", f"median {name}_per_s": "2"}
    assert page.chart(f"val_{name}").find("title")[0].text == f"step 1\nval_{name}: 1"
    assert page.lanes()[name][0].attributes["title"] == f"{name}: {name}, 1 ms"


@pytest.mark.parametrize(
    "text", ['{"traceEvents": [', "[]", '{"traceEvents": []}', '{"traceEvents": [{"ph": "X"}]}']
)
def test_a_damaged_timeline_is_named_and_the_rest_is_drawn(tmp_path, text):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    (tmp_path / "timeline.json").write_text(text)
    page = report(tmp_path)
    assert "timeline.json" in page.root.find(**{"class": "notice"})[0].text
    assert page.figures() == {"last loss": "1"}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "pass the folder that a trainer had as --out"),
        ("", [], "has no step's metrics"),
        ('[1]\n{"step": "one", "loss": 1}\n', [], "has no step's metrics"),
        ("x" * 70_000, [], "a line of over 65536 bytes"),
        (json.dumps({"step": 1} | dict.fromkeys(range(300), 1)), [], "more than 256 keys"),
        ('{"step": 1, "loss": 1}', ["--out", "/dev/null/page"], "cannot write '/dev/null/page'"),
    ],
    ids=["no file", "empty", "no steps", "long line", "many keys", "nowhere to write"],
)
def test_bad_input_gets_one_message_and_no_page(tmp_path, text, flags, message):
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    outcome = run_alone(BIN / "tandem", "report", tmp_path, *flags)
    assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
    assert message in outcome.err
    assert not (tmp_path / "report.html").exists()


def test_a_page_replaces_an_earlier_one_and_no_other_file(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    report(tmp_path)
    write_metrics(tmp_path, [{"step": 1, "loss": 2}])
    assert report(tmp_path).figures() == {"last loss": "2"}
    metrics = tmp_path / "metrics.jsonl"
    before = metrics.read_text()
    (tmp_path / "link.html").symlink_to(metrics)
    for page in (metrics, tmp_path / "link.html"):
        outcome = run_alone(BIN / "tandem", "report", tmp_path, "--out", page)
        assert (outcome.status, "not an earlier report" in outcome.err) == (1, True)
    assert metrics.read_text() == before


def test_a_page_can_go_into_a_pipe(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "loss": 1}])
    outcome = run_alone(BIN / "tandem", "report", tmp_path, "--out", "/dev/stdout")
    assert (outcome.status, outcome.out) == (0, f"{report(tmp_path).html}/dev/stdout\n"), (
        outcome.err
    )
