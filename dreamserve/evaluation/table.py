"""The figures, for a terminal."""

import textwrap
from collections.abc import Iterable

from dreamserve.evaluation.scores import RESEEDED, STILL
from dreamserve.evaluation.wording import CAVEAT, Figures, counted, direction, distinctions, number

_WIDTH = 110


def format_table(figures: Figures) -> str:
    servers, columns = figures["servers"], figures["columns"]
    first, episodes = servers[0], counted(len(figures["episodes"]), "episode")
    lines = [f"{figures['dataset']}: {episodes}, {counted(figures['control_steps'], 'control step')}"]
    for server in servers:
        trip = "round trip {median:,.0f} ms (95% within {p95:,.0f})".format(**server["round_trip_ms"])
        lines.append(f"{server['name']}  {server['saved'] or server['url']}: {distinctions(server, servers)}; {trip}")

    table = {"mean absolute error": columns}
    baselines = {"hold still": figures["baselines"][STILL], f"{first['name']} reseeded": figures["baselines"][RESEEDED]}
    for title, policy in (baselines | {server["name"]: server for server in servers}).items():
        if policy:
            table[title] = _aligned(policy["mae"].values())
    if len(servers) == 1:
        by_row = list(zip(*first["mae_by_row"].values(), strict=True))
        table |= {f"at row {row}": _aligned(by_row[row]) for row in (0, len(by_row) - 1)}
    for server in servers[1:]:
        table[f"{server['name']} - {first['name']}"] = _aligned(server["difference"].values(), "+")
        if server["interval"]:
            lows, highs = (_aligned(ends, "+") for ends in zip(*server["interval"].values(), strict=True))
            spans = zip(lows, highs, (direction(server, column) or "" for column in columns), strict=True)
            table[f"{server['name']}'s 95% interval"] = ["{} to {}  {}".format(*span) for span in spans]
    cells = [[title, *values] for title, values in table.items()]
    widths = [max(map(len, column)) for column in cells]
    lines.append("")
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)]

    lines.append("")
    for paragraph in (*(server["verdict"] for server in servers[1:]), *figures["notes"], CAVEAT):
        lines += textwrap.wrap(paragraph, _WIDTH)
    return "\n".join(line if line.isprintable() else ascii(line) for line in lines)


def _aligned(values: Iterable[float | None], sign: str = "") -> list[str]:
    """On the decimal point."""
    parts = [number(value, sign).partition(".") for value in values]
    before, after = (max(len(part[side]) for part in parts) for side in (0, 2))
    return [whole.rjust(before) + (point + decimals).ljust(after + 1) for whole, point, decimals in parts]
