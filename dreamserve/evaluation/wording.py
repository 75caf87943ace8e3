"""The figures in words, for the terminal and the report alike."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Figures = Mapping[str, Any]

STILL, RESEEDED = "holding_still", "another_seed"
CAVEAT = (
    "Open-loop error is not task success. The model saw the demonstration and never the effect of its own actions, and "
    "another good way to do the task counts as error. Use it to choose what to try on the robot."
)
_COLUMNS_NAMED = 4
_EPISODES_LISTED = 12
_WIDTH = 110


class Change(NamedTuple):
    """Where a server's actions are furthest from the first server's, for the column's range."""

    episode: int
    position: int  # in the list of episodes
    column: str
    distance: float


def number(value: float | None, sign: str = "") -> str:
    """In decimals, so that the sizes in a table show at a glance."""
    if not value:
        return "-" if value is None else "0"
    if abs(value) < 1e-8:
        return format(value, f"{sign}.0e")
    decimals = (2 if abs(value) >= 1e-3 else 1) - math.floor(math.log10(abs(value)))
    return format(value, f"{sign}.{max(decimals, 0)}f")


def percent(share: float, sign: str = "") -> str:
    decimals = 1 - math.floor(math.log10(abs(100 * share))) if share else 0
    return format(100 * share, f"{sign},.{max(decimals, 0)}f") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def direction(server: Figures, column: str) -> str | None:
    """Against the first server. None if the data cannot tell."""
    low, high = server["interval"][column] if server["interval"] else (0, 0)
    return "worse" if low > 0 else "better" if high < 0 else None


def against_holding_still(server: Figures, still: Figures, ratio: float | None, certain: bool) -> str:
    """`ratio` is of their errors, over all columns."""
    name = server["name"]
    if ratio is None:
        return f"{name} cannot be compared with holding still, since its robot reports no pose."
    if ratio == math.inf:
        return f"{name} is worse than holding still, which has no error at all."
    if ratio > 0.99:
        relation = "is worse than" if certain and ratio > 1.05 else "does not beat"
        return f"{name} {relation} holding still, with {ratio:,.1f} times its error."
    doubt = "" if certain else ", though that may be chance"
    sentence = f"{name} beats holding still, with {percent(ratio)} of its error{doubt}."
    if worse := [c for c, error in still["mae"].items() if error is not None and server["mae"][c] > error]:
        unmoved = "" if any(still["mae"][column] for column in worse) else ", which the demonstrations never move"
        sentence += f" It does not in {_first_few(worse)}{unmoved}."
    return sentence


def verdict(server: Figures, first: Figures, reseeded: Figures | None, change: Change) -> str:
    name, other, columns = server["name"], first["name"], list(server["mae"])
    if not change.distance:
        return f"{name} gives the same actions as {other}."
    own, others = (number(one["mae_by_episode"][change.column][change.position]) for one in (server, first))
    sentences = [
        f"{name} differs most from {other} in {change.column} of episode {change.episode}, by "
        f"{number(change.distance)} on average, where its error is {own} against {others}."
    ]
    findings = {way: [c for c in columns if direction(server, c) == way] for way in ("worse", "better")}
    if not server["interval"]:
        sentences += [f"One episode cannot tell {name} from {other}: an interval needs at least two."]
    elif any(findings.values()):
        sentences += [
            f"{name} is {way} than {other} in {_listed(found, server, first)}."
            for way, found in findings.items()
            if found
        ]
        if sum(map(len, findings.values())) < len(columns):
            sentences.append("In the other columns these episodes cannot tell them apart.")
    else:
        sentences += [f"Over all {len(first['error_by_episode']):,} episodes, no column can tell {name} from {other}."]
    if server["interval"] and (most := _largest_ratio({c: server["interval"][c][1] for c in columns}, first["mae"])):
        sentences.append(f"The intervals allow at most {percent(most)} more error than {other}'s in any column.")
    if reseeded and (most := _largest_ratio(server["distance"], reseeded["distance"])):
        sentences.append(f"{name} moves {other}'s actions by at most {percent(most)} of what another seed does.")
    return " ".join(sentences)


def distinctions(server: Figures, servers: Sequence[Figures]) -> str:
    """Its model and precision, and whatever else is not the same for all."""
    settings = server["settings"]
    differing = [
        name
        for name, value in settings.items()
        if any(other["settings"].get(name, value) != value for other in servers)
    ]
    if {"model", "revision", "adapter", "dtype"} & set(differing):  # which say more plainly that the identity differs
        differing = [name for name in differing if name not in ("identity", "model", "dtype")]
    words = [str(settings[name]) for name in ("model", "dtype") if settings.get(name)]
    return ", ".join(words + [f"{name} {setting(settings[name])}" for name in differing if settings[name] is not None])


def setting(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _listed(columns: Sequence[str], server: Figures, first: Figures) -> str:
    """The largest changes first."""
    shares = {c: server["difference"][c] / first["mae"][c] if first["mae"][c] else float("inf") for c in columns}
    ordered = sorted(columns, key=lambda column: -abs(shares[column]))
    return _first_few(
        [
            f"{c} ({percent(shares[c], '+') if abs(shares[c]) < 100 else number(server['difference'][c], '+')})"
            for c in ordered
        ]
    )


def _first_few(names: Sequence[str]) -> str:
    rest = len(names) - _COLUMNS_NAMED
    return ", ".join(names[:_COLUMNS_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _largest_ratio(values: Mapping[str, float], scales: Mapping[str, float]) -> float | None:
    """None if a column has a value and nothing to measure it by."""
    if any(value > 0 and not scales[column] for column, value in values.items()):
        return None
    return max((value / scales[column] for column, value in values.items() if value > 0), default=None)


def errors_by_episode(figures: Figures) -> dict[str, list[str]]:
    """A table's columns, by their titles: the episodes in which any server is furthest off, the worst first."""
    policies = {server["name"]: server["error_by_episode"] for server in figures["servers"]}
    badness = [max(errors) for errors in zip(*policies.values(), strict=True)]
    listed = sorted(range(len(badness)), key=lambda position: -badness[position])[:_EPISODES_LISTED]
    policies = {"hold still": figures["baselines"][STILL]["error_by_episode"]} | policies
    table = {"episode": [str(figures["episodes"][position]) for position in listed]}
    return table | {
        name: [percent(errors[position]) for position in listed]
        for name, errors in policies.items()
        if None not in errors
    }


def worst_episode(server: Figures) -> str:
    return "{}'s worst episode is {episode}, most of all in {column}.".format(server["name"], **server["worst"])


def format_table(figures: Figures) -> str:
    servers, columns = figures["servers"], figures["columns"]
    first, episodes = servers[0], counted(len(figures["episodes"]), "episode")
    lines = [f"{figures['dataset']}: {episodes}, {counted(figures['control_steps'], 'control step')}"]
    for server in servers:
        trip = "round trip {median:,.0f} ms (95% within {p95:,.0f})".format(**server["round_trip_ms"])
        lines.append(f"{server['name']}  {server['saved'] or server['url']}: {distinctions(server, servers)}; {trip}")
    lines += _paragraphs(*(server["against_holding_still"] for server in servers))
    lines += _paragraphs(*(server["verdict"] for server in servers[1:]))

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
    lines += _grid(table)
    lines += _paragraphs(
        *map(worst_episode, servers), "The worst episodes, by error as a share of the columns' ranges:"
    )
    lines += _grid(errors_by_episode(figures))
    lines += _paragraphs(*figures["notes"], CAVEAT)
    return "\n".join(line if line.isprintable() else ascii(line) for line in lines)


def _paragraphs(*texts: str) -> list[str]:
    return ["", *(line for text in texts for line in textwrap.wrap(text, _WIDTH))] if texts else []


def _grid(table: Mapping[str, Sequence[str]]) -> list[str]:
    cells = [[title, *values] for title, values in table.items()]
    widths = [max(map(len, column)) for column in cells]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True))]


def _aligned(values: Iterable[float | None], sign: str = "") -> list[str]:
    """On the decimal point."""
    parts = [number(value, sign).partition(".") for value in values]
    before, after = (max(len(part[side]) for part in parts) for side in (0, 2))
    return [whole.rjust(before) + (point + decimals).ljust(after + 1) for whole, point, decimals in parts]
