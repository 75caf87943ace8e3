"""The benchmark's figures as text."""

from typing import Any

from dreamserve.units import format_bytes


def format_report(figures: dict[str, Any]) -> str:
    cut = f", cut to {figures['layers']} layers" if figures["layers"] else ""
    lines = [f"{figures['model']}{cut}; dreamserve {figures['version']}, torch {figures['torch']}"]
    if sampling := figures["sampling"]:
        lines.append("; ".join(f"{name} {_as_typed(value)}" for name, value in sampling.items()))
    if "fleets" in figures:
        one, most = figures["fleets"][0], figures["fleets"][-1]
        lines.append(_runtime(most["runtime"]))
        lines += [f"{fleet['replicas']} replicas, {_many(fleet)}" for fleet in figures["fleets"]]
        return "\n".join(
            [*lines, f"{most['steps_per_second']['p50'] / one['steps_per_second']['p50']:.2f} times the steps"]
        )
    return "\n".join([*lines, *_steps(figures), *(_socket(figures["socket"]) if "socket" in figures else ())])


def _as_typed(value: Any) -> str:
    return f"{','.join(map(str, value))} ({len(value)})" if isinstance(value, list | tuple) else str(value)


def _runtime(runtime: dict[str, Any]) -> str:
    choices = [f"{name} {value}" for name, value in runtime.items() if name not in ("device", "dtype", "compile")]
    return ", ".join(
        [runtime["device"], runtime["dtype"], f"compile {'on' if runtime['compile'] else 'off'}", *choices]
    )


def _range(spread: dict[str, float], digits: int = 3) -> str:
    return f"{spread['p50']:.{digits}f} ({spread['min']:.{digits}f} to {spread['max']:.{digits}f}, n={spread['n']})"


def _steps(figures: dict[str, Any]) -> list[str]:
    plan, calls = figures["plan"], figures["kept"]["calls"]
    stages = dict.fromkeys(stage for call in calls for stage in call["stages"])
    rows = {stage: [call["stages"].get(stage) for call in calls] for stage in stages}
    rows |= {f"total {name}": [call["seconds"][name] for call in calls] for name in ("p50", "p99")}
    chunk = figures["kept"]["seconds_per_chunk"]
    lines = [
        f"{plan['devices']} x {_runtime(figures['runtime'])}",
        f"the actions' digest, which every run on this machine must share: {figures['kept']['actions_sha256'][:16]}",
        f"load {figures['load_seconds']:.1f} s, warm-up {figures['warm_up_seconds']:.1f} s, "
        f"peak memory {format_bytes(figures['peak_memory_bytes'])}",
        "",
        f"{'ms, by call':<12}" + "".join(f"{index + 1:>10}" for index in range(len(calls))),
        *(
            f"{name:<12}" + "".join(f"{'-' if s is None else f'{1000 * s:.1f}':>10}" for s in row)
            for name, row in rows.items()
        ),
        "",
        "seconds per chunk, as the mean over a window: median (range)",
        f"  {_range(chunk)}  served",
    ]
    for name, meaning in (
        ("rebuilt", "rebuilding on every call"),
        ("baseline", "baseline: eager, one branch at a time"),
    ):
        if name in figures:
            other = figures[name]["seconds_per_chunk"]
            lines.append(f"  {_range(other)}  {meaning} ({other['p50'] / chunk['p50']:.2f} times)")
    if "tflop_per_call" in figures:
        rate, peak = figures["tflop_per_call"] / chunk["p50"], figures["matmul_tflops"] * plan["devices"]
        precision = "bfloat16" if plan["dtype"] == "fp8" else plan["dtype"]
        lines.append(
            f"{figures['tflop_per_call']:.4g} TFLOP a call (counted) at {rate:.4g} TFLOP/s: "
            f"{rate / peak:.0%} of the {peak:.4g} measured here on a large {precision} product"
        )
    return lines


def _socket(socket: dict[str, Any]) -> list[str]:
    lines = ["", f"ms for a request of {format_bytes(socket['request_bytes'])}: median (range)"]
    for name, meaning in (("plain", "one robot"), ("recording", "with --record"), ("page_open", "with the page open")):
        lines.append(
            f"  {meaning:<20} step {_range(socket[name]['infer_ms'], 1)}, added {_range(socket[name]['added_ms'], 1)}"
        )
    return [*lines, _many(socket["many"])]


def _many(many: dict[str, Any]) -> str:
    trips = many["round_trip_ms"]
    return (
        f"{many['robots']} robots: {_range(many['steps_per_second'], 2)} steps/s, round trip p50 {trips['p50']:.0f} ms "
        f"and p99 {trips['p99']:.0f} ms, {many['found_their_blocks']:.0%} found their blocks"
    )
