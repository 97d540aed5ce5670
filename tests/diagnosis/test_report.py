import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fastpipe import Report
from fastpipe.cli.main import main
from fastpipe.diagnosis.measure.measurements import ModuleTime, Synchronisation
from fastpipe.diagnosis.report.result import report_on
from tests.diagnosis.given import given, images, ms

FIXTURE = Path(__file__).parent / "fixtures" / "report-v1.json"
MARKUP = '<script>alert("x")</script><img src=x>[bold]\x1b[2J'


def report_full_of(text):
    measured = given(
        40, 30, 20, busy=4, on=text,
        modules=[ModuleTime(text, text, 1, 0.01, 0.0, frozen=True)],
        synchronisations=[Synchronisation(text, text, 1, text, 1.0)],
        setup={"batch": [replace(images(), name=text)], "environment": {text: text}},
    )  # fmt: skip
    return replace(report_on(measured, [text]), verdict=text, reason=text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_json_round_trip(tmp_path):
    report = report_full_of("naïve 名前")
    report.save(tmp_path / "new" / "report.json")
    assert Report.load(tmp_path / "new" / "report.json") == report


def test_a_version_1_report_still_opens():
    report = Report.load(FIXTURE)
    assert report.verdict == "launch"
    assert report.measurements.setup.batch[0].shape == [4, 8]
    assert "Adam is not fused" in str(report)


def test_a_version_1_report_with_facts_about_its_samples_still_opens():
    report = Report.load(FIXTURE.with_name("report-v1-samples.json"))
    assert report.findings[0].name == "zarr-decoding"
    assert "\n         loader = fastpipe.DataLoader(dataset, batch_size=64" in str(report)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: fields.update(version=2), "Upgrade fastpipe"),
        (lambda fields: fields.update(format="other"), "is not a report"),
        (lambda fields: fields.pop("parts"), "damaged.*parts"),
        (lambda fields: fields["parts"]["copy"].update(share='"><b>'), r"parts\.copy\.share"),
        (lambda fields: fields["parts"]["copy"].update(share=float("nan")), "share cannot be"),
        (lambda fields: fields["measurements"].update(real=[1]), r"measurements\.real"),
    ],
)
def test_a_newer_or_damaged_report_is_refused(tmp_path, damage, message):
    fields = json.loads(FIXTURE.read_text(encoding="utf-8"))
    damage(fields)
    (tmp_path / "r.json").write_text(json.dumps(fields), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "r.json")


def test_another_suffix_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        Report.load(FIXTURE).save(tmp_path / "train.py")
    assert (tmp_path / "train.py").read_text() == "mine"


def test_users_text_stays_text(tmp_path):
    report, harmless = report_full_of(MARKUP), report_full_of("plain")
    report.save(tmp_path / "a.html")
    harmless.save(tmp_path / "b.html")
    page, plain = (Page((tmp_path / n).read_text(encoding="utf-8")) for n in ("a.html", "b.html"))
    assert (page.tags, page.attributes) == (plain.tags, plain.attributes)
    assert Page(report._repr_html_()).tags == Page(harmless._repr_html_()).tags
    assert '<script>alert("x")</script>' in page.text
    assert "\x1b" not in str(report)
    assert "[bold]" in str(report)


def test_the_page_stands_alone_and_charts_the_shares(tmp_path):
    report_on(given(100, 60, 50, busy=20)).save(tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert not {"src", "href"} & {name for name, _ in Page(html).attributes}
    for share in ("40", "10", "30", "20"):
        assert f'style="width:{share}.00%' in html


def test_the_text_shows_shares_noise_and_gains_in_ascii():
    text = str(report_on(given(ms(100, 3), ms(40, 4), 40, busy=20)))
    (row,) = (line.split()[3:] for line in text.splitlines() if line.startswith("  loading the"))
    assert row[:7] == ["(loader)", "60%", "60.0", "ms", "5.00", "ms", "2.5x"]
    assert text.isascii()


def compared(tmp_path, capsys, a, b):
    report_on(a).save(tmp_path / "a.json")
    report_on(b).save(tmp_path / "b.json")
    assert main(["compare", str(tmp_path / "a.json"), str(tmp_path / "b.json")]) == 0
    return capsys.readouterr().out


def repository(real, step, head, dtype, batches, benchmark, version):
    modules = [
        ModuleTime("stem", "Conv2d", 100, 0.002, 0.004),
        ModuleTime("neck", "Linear", 50, step / 8000, 0.0),
        ModuleTime("head", "Linear", head, step / 4000, step / 4000),
    ]
    setup = {
        "batch": [images(dtype)],
        "loader": {"batches": batches, "drop_last": True},
        "flags": {"cudnn.benchmark": benchmark},
        "versions": {"torch": version},
    }
    return given(real, step, step, busy=step * 0.9, modules=modules, setup=setup)


def test_compare_lists_differences_largest_first(tmp_path, capsys):
    slow = repository(100, 90, 10**6, "float32", 2000, False, "2.4.0")
    fast = repository(17, 16, 10**3, "uint8", 1000, True, "2.9.0")
    text = compared(tmp_path, capsys, slow, fast)
    assert "An epoch takes 200 s in a and 17.0 s in b." in text
    order = ["the real loop", "part: compute", "part: loader", "head", "neck", "batch[0]"]
    order += ["loader.batches", "versions.torch", "flags.cudnn.benchmark"]
    places = [text.index(f"\n  {name} ") for name in order]
    assert places == sorted(places)
    assert "5.9x faster" in text
    assert "stem" not in text
    assert "drop_last" not in text


def test_compare_leaves_out_noise(tmp_path, capsys):
    a, b = given(ms(20, 3), ms(20, 3), busy=18), given(ms(22, 3), ms(22, 3), busy=20)
    assert "No difference is larger than the noise" in compared(tmp_path, capsys, a, b)


def test_compare_keeps_control_codes_from_the_terminal(tmp_path, capsys):
    text = compared(tmp_path, capsys, report_full_of(MARKUP).measurements, given(9, 9, busy=8))
    assert "<script>" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("content", [None, b"<html>", b"\xff\xfe\x00", b"[]"])
def test_compare_names_a_file_that_is_no_report(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "wrong.json").write_bytes(content)
    assert main(["compare", str(FIXTURE), str(tmp_path / "wrong.json")]) == 2
    assert "wrong.json" in capsys.readouterr().err


def test_compare_does_not_wait_for_torch_to_import():
    code = "import sys, fastpipe.cli.compare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_failed_save_keeps_the_old_report(tmp_path, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(b"{")
        raise OSError("No space left on device")

    report = Report.load(FIXTURE)
    report.save(tmp_path / "r.json")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        report.save(tmp_path / "r.json")
    assert [Report.load(file) for file in tmp_path.iterdir()] == [report]
