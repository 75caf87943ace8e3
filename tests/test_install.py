"""The Makefile's install, with a stand-in for pip."""

import os
import subprocess

from tests.support.episodes import ROOT

CUDA_12 = "torch>=2.11 --index-url https://download.pytorch.org/whl/cu126"


def test_another_torch_is_installed_over_the_first_and_then_kept(tmp_path):
    venv, log, python = tmp_path / "venv", tmp_path / "log", tmp_path / "python"
    python.write_text(f"#!/bin/sh\nmkdir -p $3/bin; cd $3/bin; echo 'echo \"$@\" >> {log}' > pip; chmod +x pip\n")
    python.chmod(0o755)

    def install(*settings):
        log.write_text("")
        command = ["make", "install", f"VENV={venv}", f"PYTHON={python}", *settings]
        subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True, timeout=60)
        return [line.removeprefix("install --quiet ") for line in log.read_text().splitlines()]

    assert install() == ["torch==2.13.0", "--editable .[dev]"]
    assert install(f"TORCH={CUDA_12}") == [f"--force-reinstall {CUDA_12}", "--editable .[dev]"]
    assert install(f"TORCH={CUDA_12}") == install() == []
