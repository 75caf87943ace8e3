"""The checks that are too slow for CI, as far as that is quick."""

import importlib
import re
import sys

import pytest

from tests.checks import gpu
from tests.support.episodes import ROOT

NAMES = re.search(r"^CHECKS := (.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()


@pytest.mark.parametrize("name", NAMES)
def test_each_imports(name):
    assert callable(importlib.import_module(f"tests.checks.{name.replace('-', '_')}").main)


def test_a_gpu_part_that_fails_or_hangs_hides_no_other_and_all_go_in_one_report(monkeypatch, tmp_path):
    def part(program):
        return lambda device: gpu.run([sys.executable, "-c", program])

    parts = {"crashes": part("print('a clue', flush=True); import os; os.abort()"), "raises": lambda device: 1 / 0}
    parts |= {"hangs": part("import signal; signal.pause()"), "works": part("print('0.9 s')")}
    for name, function in parts.items():
        function.__doc__ = name
    monkeypatch.setattr(gpu, "PARTS", parts)
    monkeypatch.setattr(gpu, "describe_machine", lambda: "a machine")
    report = ["--report", str(tmp_path / "report.md")]
    assert gpu.main(["crashes", "raises", "works", *report]) == 1
    assert gpu.main(["works", *report]) == 0 and "| hangs | not run |" in (tmp_path / "report.md").read_text()
    monkeypatch.setattr(gpu, "HUNG_SECONDS", 0)
    assert gpu.main(["hangs", *report]) == 1
    text = (tmp_path / "report.md").read_text()
    assert re.findall(r"^\| \w+ \| (passed|FAILED)", text, re.M) == ["FAILED"] * 3 + ["passed"]
    assert all(said in text for said in ("a machine", "a clue", "ZeroDivisionError", "stopped after", "0.9 s"))
