"""The Makefile's install, with a stand-in for pip."""

import os
import subprocess
import sys

from tests.support.episodes import ROOT

CUDA_12 = "torch>=2.11 --index-url https://download.pytorch.org/whl/cu126"


def test_another_torch_is_installed_over_the_first_and_then_kept(tmp_path):
    venv, log, python = tmp_path / "venv", tmp_path / "log", tmp_path / "python"
    make_pip = f"mkdir -p $3/bin; cd $3/bin; echo 'echo \"$@\" >> {log}' > pip; chmod +x pip"
    python.write_text(f'#!/bin/sh\ntest "$1" = -c && exit\n{make_pip}\n')
    python.chmod(0o755)

    def install(*settings):
        log.write_text("")
        command = ["make", "install", f"VENV={venv}", f"PYTHON={python}", *settings]
        subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True, timeout=60)
        return [line.removeprefix("install --quiet ") for line in log.read_text().splitlines()]

    assert install() == ["torch==2.13.0", "--editable .[dev]"]
    assert install(f"TORCH={CUDA_12}") == [f"--force-reinstall {CUDA_12}", "--editable .[dev]"]
    assert install(f"TORCH={CUDA_12}") == install() == []


def test_an_old_python_is_refused_before_it_makes_an_environment(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    command = ["make", "install", f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}"]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode and "PYTHON=python3.12" in result.stderr and not (tmp_path / "venv").exists()
