"""The figures, for a terminal."""

import textwrap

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
            table[title] = [number(policy["mae"][column]) for column in columns]
    if len(servers) == 1:
        for row in (0, len(first["mae_by_row"][columns[0]]) - 1):
            table[f"row {row}"] = [number(first["mae_by_row"][column][row]) for column in columns]
    for server in servers[1:]:
        table[f"{server['name']} - {first['name']}"] = [number(server["difference"][c], "+") for c in columns]
        if server["interval"]:
            spans = [" to ".join(number(end, "+") for end in server["interval"][column]) for column in columns]
            marks = [" *" if direction(server, column) else "  " for column in columns]
            table[f"{server['name']}'s 95% interval  "] = [span + mark for span, mark in zip(spans, marks, strict=True)]
    cells = [[title, *values] for title, values in table.items()]
    widths = [max(map(len, column)) for column in cells]
    lines.append("")
    for name, *values in zip(*cells, strict=True):
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip())

    lines.append("")
    for paragraph in (*(server["verdict"] for server in servers[1:]), *figures["notes"], CAVEAT):
        lines += textwrap.wrap(paragraph, _WIDTH)
    return "\n".join(line if line.isprintable() else ascii(line) for line in lines)
