"""All that a GPU must pass, with no download, as one report.

make check-gpu                          every part
make check-gpu ARGS='parity bench'      some; the report keeps the others' earlier results
make check-gpu ARGS='--device cpu'      a rehearsal on small models
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tests.support.episodes import ROOT
from tests.support.lingbot import SMALL, TINY

HUNG_SECONDS = 3600
SHOWN_LINES = 60
PYTEST = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", "--show-capture=log", "-p", "no:cacheprovider"]
DESCRIBE_TORCH = "import torch; print('torch', torch.__version__, 'with cuDNN', torch.backends.cudnn.version())"


def run(command, **environment):
    """The exit status and the output, which is shown as it comes."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as output, open(output.name, "w") as sink:
        options = {"cwd": ROOT, "env": os.environ | environment, "start_new_session": True}
        process = subprocess.Popen([*map(str, command)], stdout=sink, stderr=sink, **options)
        deadline, text = time.monotonic() + HUNG_SECONDS, ""
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                print(new := output.read(), end="", flush=True)
                text += new
                if process.returncode is not None:
                    return process.returncode, text
                if time.monotonic() > deadline:
                    return 1, f"{text}\nstopped after {HUNG_SECONDS} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def bench(device, *options, models=(["demo"], ["random-14b"]), **environment):
    """`models` are that of a rehearsal, and that of a GPU."""
    model = [*models[0], "--compile", "true"] if device == "cpu" else models[1]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        command = [sys.executable, "-m", "dreamserve", "bench", *model, "--device", device, "--json", file, *options]
        status, text = run(command, **environment)
        figures = None if status else json.loads(file.read_text())
    if figures and not figures["runtime"]["compile"]:
        return None, text + "\ncompilation failed, so these figures are not those of the tuned path"
    return figures, text


def gpu_tests(device, names):
    return run([*PYTEST, "tests/dreamzero/test_parity.py", "-k", f"a_gpu and {names}", "--device", device])


def parity(device):
    """The recorded actions on a small checkpoint, in float32 and bfloat16, eager and compiled."""
    return gpu_tests(device, "not (fp8 or nvfp4 or history)")


def fp8(device):
    """The same in FP8, with each of its two kernels."""
    return gpu_tests(device, "fp8")


def nvfp4(device):
    """The same in NVFP4, and its product against a CPU's emulation. A GPU that lacks it must be refused."""
    return gpu_tests(device, "nvfp4")


def history(device):
    """At the real width, history that is attended to in the pool gives the same bits as a copy of it."""
    return gpu_tests(device, "history")


def repeat(device):
    """Two processes, each compiling ten layers of the real width from empty caches, give the same bits."""
    digests, texts = [], []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache:
            caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
            figures, text = bench(device, "--layers", 10, "--windows", 1, "--robots", 0, **caches)
        if figures is None:
            return 1, text
        digests += [figures[name]["actions_sha256"] for name in ("kept", "rebuilt")]
        texts.append(f"{figures['runtime']}: kept {digests[-2][:16]}, rebuilt {digests[-1][:16]}")
    return len(set(digests)) > 1, "\n".join(texts)


def churn(device, tests="not more_ids_than_the_cap"):
    """Sessions cannot exhaust the pool, and robots that share it get the bits that each gets alone."""
    model = [] if device == "cpu" else ["--model", "random-14b"]
    return run([*PYTEST, "tests/engine/test_churn.py", "-k", tests, *model, "--device", device])


def cap(device):
    """The rest of the churn test: more sessions than the cap on their count."""
    return churn(device, "more_ids_than_the_cap")


def benchmark(device):
    """`dreamserve bench` at the 14B shape."""
    figures, text = bench(device, "--windows", 2, "--robots", 3)
    return figures is None, text


def quantized(device):
    """The same in the fewest bits that the device has. Its warm-up also holds a rebuild to the same bits."""
    major = output_of(sys.executable, "-c", f"import torch; print(torch.cuda.get_device_capability({device!r})[0])")
    dtype = "nvfp4" if device == "cpu" or int(major or 0) >= 10 else "fp8"
    figures, text = bench(device, "--dtype", dtype, "--windows", 2, "--robots", 0)
    return figures is None, text


def lingbot_parity(device):
    """LingBot-VA's recorded actions on a small checkpoint, eager and as CUDA graphs, which must keep the bits."""
    return run([*PYTEST, "tests/lingbot/test_parity.py", "-k", "a_gpu_gives", "--device", device])


def lingbot_churn(device):
    """Its churn test, at the released shape."""
    model = [] if device == "cpu" else ["--model", "random-lingbot"]
    return run([*PYTEST, "tests/lingbot/test_churn.py", *model, "--device", device])


def lingbot_bench(device):
    """`dreamserve bench` at its released shape, for RoboTwin. Warm-up checks every graph, and a rebuild."""
    models = [TINY, "--embodiment", SMALL], ["random-lingbot"]
    figures, text = bench(device, "--windows", 2, "--robots", 2, models=models)
    if figures and device != "cpu" and not figures["runtime"].get("cuda_graphs"):
        return True, text + "\nno graph was captured, so these figures are not those of the tuned path"
    return figures is None, text


PARTS = {part.__name__: part for part in (parity, fp8, nvfp4, history, repeat, churn, cap)}
PARTS |= {"bench": benchmark, "quantized": quantized}
PARTS |= {"lingbot-parity": lingbot_parity, "lingbot-churn": lingbot_churn, "lingbot-bench": lingbot_bench}


def output_of(*command):
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=120).stdout.strip()
    return None


def describe_machine():
    gpus = output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    torch = output_of(sys.executable, "-c", DESCRIBE_TORCH) or "torch does not import"
    return f"{gpus or 'nvidia-smi shows no GPU'}; {torch}; Python {platform.python_version()}, {platform.machine()}"


def run_part(name, device):
    print(f"\n== {name}: {PARTS[name].__doc__}", flush=True)
    start = time.monotonic()
    try:
        failed, text = PARTS[name](device)
    except Exception as error:  # one part must not hide the others
        failed, text = True, repr(error)
    return {
        "verdict": "FAILED" if failed else "passed",
        "seconds": round(time.monotonic() - start),
        "when": f"{datetime.now(UTC):%F %R} UTC",
        "commit": output_of("git", "describe", "--always", "--dirty") or "unknown",
        "output": "\n".join(text.strip().splitlines()[-SHOWN_LINES:]),
    }


def format_report(machine, device, results):
    rehearsal = ["**A rehearsal on small models: it says nothing of a GPU.**", ""] if device == "cpu" else []
    lines = [f"# dreamserve on {device}", "", *rehearsal, machine, ""]
    lines += ["| Part | Result | Seconds | Commit | When |", "|---|---|---|---|---|"]
    for name in PARTS:
        result = results.get(name, {"verdict": "not run"})
        cells = [name, *(result.get(key, "") for key in ("verdict", "seconds", "commit", "when"))]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    for name in filter(results.__contains__, PARTS):
        lines += ["", f"## {name}", "", PARTS[name].__doc__, "", "```", results[name]["output"], "```"]
    return "\n".join(lines) + "\n"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "runs" / "check-gpu.md")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")

    names, device, report = arguments.parts or list(PARTS), arguments.device, arguments.report
    report.parent.mkdir(parents=True, exist_ok=True)
    machine, saved, results = describe_machine(), report.with_suffix(".json"), {}
    with suppress(OSError, ValueError, KeyError):
        results = json.loads(saved.read_text())[f"{device} on {machine}"]
    for name in names:
        results[name] = run_part(name, device)
        saved.write_text(json.dumps({f"{device} on {machine}": results}))
        report.write_text(format_report(machine, device, results))
    print("", *(f"{name}: {results[name]['verdict']}" for name in names), f"the report is {report}", sep="\n")
    return int(any(results[name]["verdict"] != "passed" for name in names))


if __name__ == "__main__":
    sys.exit(main())
