import json
from pathlib import Path

import pytest

from benchmarks.report import describe_machine, main


def result(name, group, seconds, **extra):
    return {"name": name, "group": group, "stats": {"median": seconds}, "extra_info": extra}


@pytest.fixture
def results(tmp_path):
    machine = {"machine": "x86", "system": "Linux", "python_version": "3.11"}
    machine["fastpipe"] = describe_machine() | {"cores": 3, "gpu": "Some GPU"}
    benchmarks = [
        result("a", "Loading", 0.5, samples=1500, label="ours | <b> $x^$", note="warm"),
        result("b", "Loading", 2.0, samples=200, baseline=True, columns={"Waiting": "9%"}),
        result("test_slow", None, 0.004),
        result("test_fast", None, 0.00005),
    ]
    file = tmp_path / "results.json"
    file.write_text(json.dumps({"machine_info": machine, "benchmarks": benchmarks}))
    return str(file)


def test_groups_become_tables_with_hardware_and_versions(results, capsys):
    main([results])
    heading, *lines = capsys.readouterr().out.splitlines()
    assert all(fact in heading for fact in ("3 cores of x86", "Some GPU", "torch 2.", "zarr "))
    assert [line for line in lines if line.startswith(("| ", "#"))] == [
        "### Loading",
        "| Setup | Samples/s | Speed-up | Waiting | Note |",
        r"| ours \| \<b> $x^$ | 3,000 | 30 x |  | warm |",
        "| b | 100 | 1.00 x | 9% |  |",
        "### Other",
        "| Setup | Time | Speed-up |",
        "| test_slow | 4.00 ms | 1.00 x |",
        "| test_fast | 50.0 us | 80 x |",
    ]


def test_several_runs_give_medians_whose_ratio_is_that_of_the_rates_shown(
    tmp_path, results, capsys
):
    document, files = json.loads(Path(results).read_text()), []
    for number, (slow, fast) in enumerate([(1.0, 0.5), (2.0, 0.1), (4.0, 1.0)]):
        document["benchmarks"] = [
            result("slow", "Loading", slow, samples=100),
            result("fast", "Loading", fast, samples=100, **({"note": "cold"} if number else {})),
        ]
        files.append(tmp_path / f"{number}.json")
        files[-1].write_text(json.dumps(document))
    main(list(map(str, files)))
    assert "| fast | 200 | 4.00 x | cold |" in capsys.readouterr().out.splitlines()


def test_the_chart_is_drawn_and_linked(tmp_path, results):
    pytest.importorskip("matplotlib")
    page, chart = tmp_path / "docs/page.md", tmp_path / "docs/images/chart.png"
    main([results, "--only", "load", "--output", str(page), "--chart", str(chart)])
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert "(<images/chart.png>)" in page.read_text() and "Other" not in page.read_text()


def test_wrong_input_is_explained(results):
    with pytest.raises(SystemExit, match="not the output of"):
        main([__file__])
    with pytest.raises(SystemExit, match="No group to report"):
        main([results, "--only", "absent"])


def test_a_difference_within_the_noise_is_called_so(results, capsys):
    document = json.loads(Path(results).read_text())
    rounds = {"a": [1.0, 1.01, 0.99, 1.0], "b": [0.7, 0.9, 0.9, 1.1], "c": [0.9, 0.91, 0.89, 0.9]}
    document["benchmarks"] = [
        result(name, "Close", mid, samples=900) | {"stats": {"median": mid, "data": times}}
        for (name, times), mid in zip(rounds.items(), (1.0, 0.9, 0.9), strict=True)
    ]
    Path(results).write_text(json.dumps(document))
    main([results])
    assert capsys.readouterr().out.split("---:|\n")[1].splitlines()[:3] == [
        "| a | 900 | 1.00 x |",
        "| b | 1,000 ± 26% | 1.11 x, within the noise |",
        "| c | 1,000 | 1.11 x |",
    ]
