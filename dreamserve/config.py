"""The server's settings. Each field is both a flag and a key of the YAML file, and both are read by the same parser."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from dreamserve import parsers
from dreamserve.errors import StartupError
from dreamserve.policy import ModelOptions
from dreamserve.units import parse_bytes

API_KEY_VARIABLE = "DREAMSERVE_API_KEY"
_MAPS = ("adapter", "sampling")
REPEATABLE = (*_MAPS, "allowed_host")  # flags that may be given more than once
_LISTS = (*REPEATABLE, "steps", "device")
_FOR_THE_SOCKET = ("host", "port", "reply", "allowed_host", "api_key", "api_key_file", "tls_cert", "tls_key")


def _setting(parse: Callable[[Any], Any], help: str, default: Any = None, *, runs_model: bool = False) -> Any:
    """`runs_model` marks the settings that `plan` and `bench` share with `serve`."""
    return field(
        default=default, repr=parse is not parsers.key, metadata={"parse": parse, "help": help, "model": runs_model}
    )


@dataclass(frozen=True)
class Config:
    model: str | None = _setting(
        parsers.text,
        "a checkpoint's folder, its name on the hub, or an untrained one: demo, random-14b or random-lingbot",
        runs_model=True,
    )
    revision: str | None = _setting(
        parsers.text,
        "a commit, tag or branch on the hub; main is the newest (default: the one served last)",
        runs_model=True,
    )
    tokenizer: str | None = _setting(parsers.text, "a folder or hub name with tokenizer.json", runs_model=True)
    embodiment: str | None = _setting(
        parsers.text, "the robot's name or file, where the checkpoint has several or none", runs_model=True
    )
    prompt_template: str | None = _setting(
        parsers.text, "for a new robot: its training sentence, with {task}", runs_model=True
    )
    layout: str | None = _setting(
        parsers.one_of("grid", "row"), "how training joined the views: grid or row", runs_model=True
    )
    base: str | None = _setting(
        parsers.text, "the base of a checkpoint that holds only part of the model", runs_model=True
    )
    adapter: Mapping[str, str] | None = _setting(
        parsers.pairs("NAME=PATH"), "NAME=PATH of a fine-tune; repeatable", runs_model=True
    )
    steps: str | None = _setting(
        parsers.text, "8 (default), 5, 6, 7, 16, adaptive, or a list, as 0,1,6,11 for four", runs_model=True
    )
    sampling: Mapping[str, str] | None = _setting(
        parsers.pairs("NAME=VALUE"), "NAME=VALUE, a default of the recipe in /v1/status; repeatable", runs_model=True
    )
    noise: str = _setting(
        parsers.one_of("device", "cpu"), "device, or cpu: the same on any machine", "device", runs_model=True
    )

    device: tuple[str, ...] = _setting(
        parsers.devices, "auto, cpu, cuda:N, or cuda:0,cuda:1", ("auto",), runs_model=True
    )
    dtype: str = _setting(
        parsers.one_of("auto", "bfloat16", "float32", "fp8", "nvfp4"),
        "bfloat16 (a GPU's default), float32 (a CPU's), fp8, or nvfp4 (for a Blackwell)",
        "auto",
        runs_model=True,
    )
    compile: bool | None = _setting(parsers.switch, "true (a GPU's default) or false (a CPU's)", runs_model=True)
    attention: str = _setting(
        parsers.one_of("auto", "flash", "cudnn", "efficient", "math"),
        "auto (default: the fastest, timed once on each machine), flash, cudnn, efficient or math",
        "auto",
        runs_model=True,
    )
    kv_blocks: int | None = _setting(parsers.whole_number(1), "the pool's size (default: what fits)", runs_model=True)
    max_sessions: int = _setting(
        parsers.whole_number(1), "sessions held in memory (default: 256)", 256, runs_model=True
    )
    journal_budget: int | None = _setting(
        parse_bytes, "the most that their journals may hold (default: 10GB, or 10MB a session if that is more)"
    )
    step_timeout: int | None = _setting(parsers.whole_number(1), "seconds until a step is hung (default: from warm-up)")
    replicas: int | None = _setting(parsers.whole_number(1), "run this many copies of the model on Ray")

    host: str = _setting(parsers.text, "the address to listen on (default: 127.0.0.1)", "127.0.0.1")
    port: int = _setting(parsers.whole_number(0, 65535), "the port, or 0 for any free one (default: 8000)", 8000)
    reply: str = _setting(
        parsers.one_of("map", "array"), "map (default) or array, for clients that send 'endpoint'", "map"
    )
    history: bool | None = _setting(
        parsers.switch_or_auto,
        "auto (default): single frames with no id start over; on: they keep their history; off: all start over",
    )
    state_check: str = _setting(
        parsers.one_of("refuse", "warn"),
        "refuse (default) or warn, for a state far outside the range seen in training",
        "refuse",
    )
    allowed_host: tuple[str, ...] | None = _setting(
        parsers.host_names, "without a key, another name under which browsers may reach the server; repeatable"
    )
    api_key: str | None = _setting(parsers.key, f"the key that clients must send (or set {API_KEY_VARIABLE})")
    api_key_file: Path | None = _setting(parsers.path, "a file that holds the key")
    tls_cert: Path | None = _setting(parsers.path, "a PEM certificate chain, to serve wss:// and https://")
    tls_key: Path | None = _setting(parsers.path, "the certificate's private key")

    state_dir: Path | Literal["none"] | None = _setting(
        parsers.folder_or_none, "where sessions survive a restart, or none (default: under ~/.local/state/dreamserve)"
    )
    state_budget: int | None = _setting(
        parse_bytes,
        "the most that folder may hold (default: 10GB, and for the default one a tenth of the disk)",
    )
    record: Path | None = _setting(parsers.path, "a folder in which to record requests and replies")
    record_budget: int = _setting(parse_bytes, "the most that folder may hold (default: 10GB)", 10**10)

    def __post_init__(self) -> None:
        for setting in fields(self):  # values from Python are checked as flags are
            value = getattr(self, setting.name)
            if value is not setting.default:
                parsed = None if value is None else _parse(setting.name, _as_flag(setting.name, value), setting.name)
                object.__setattr__(self, setting.name, setting.default if parsed is None else parsed)
        if self.steps and "steps" in (self.sampling or {}):
            raise StartupError("--steps and --sampling both set the steps; keep one")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        if self.replicas and len(self.device) > 1:
            raise StartupError("a replica has one GPU, so --replicas cannot be combined with two devices")
        if self.replicas and ":" in self.device[0]:
            raise StartupError(
                "Ray picks each replica's GPU; use --device cuda, and CUDA_VISIBLE_DEVICES to limit them"
            )

    @property
    def model_name(self) -> str:
        return self.model or "demo"

    @property
    def max_journal_bytes(self) -> int:
        return max(10**10, 10**7 * self.max_sessions) if self.journal_budget is None else self.journal_budget

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(
            steps=self.steps,
            tokenizer=self.tokenizer,
            embodiment=self.embodiment,
            prompt_template=self.prompt_template,
            layout=self.layout,
            base=self.base,
            adapters=self.adapter or {},
            noise="cpu" if self.noise == "cpu" else None,
            attention=None if self.attention == "auto" else self.attention,
        )


SETTINGS: Mapping[str, Field[Any]] = {setting.name: setting for setting in fields(Config)}


def load_config(flags: Mapping[str, Any], file: Path | None = None) -> Config:
    """Flags override the file. The environment gives the API key where neither does."""
    stored = _read_file(file) if file else {}
    if flags.keys() & {"api_key", "api_key_file"}:
        stored = {name: value for name, value in stored.items() if name not in ("api_key", "api_key_file")}
    given = {name: _parse(name, value, "--" + name.replace("_", "-")) for name, value in flags.items()}
    if "sampling" in given:  # each of its names is a setting of its own
        given["sampling"] = stored.get("sampling", {}) | given["sampling"]
    config = Config(**stored | given)

    if config.api_key and config.api_key_file:
        raise StartupError("api_key and api_key_file are both set; keep one")
    if config.api_key_file:
        key = _parse("api_key", _read_text(config.api_key_file), f"the key in {config.api_key_file}")
        return replace(config, api_key=key)
    if not config.api_key and API_KEY_VARIABLE in os.environ:
        return replace(config, api_key=_parse("api_key", os.environ[API_KEY_VARIABLE], API_KEY_VARIABLE))
    return config


def settings_from_python(model: object, settings: Mapping[str, Any]) -> Config:
    """For a model in this process, which has no socket."""
    for name in settings:
        if name in _FOR_THE_SOCKET:
            raise StartupError(f"{name} is a setting of the server, and would have no effect here; leave it out")
        _check_name(name, name)
    return Config(**{"model": model, "state_dir": "none", **settings})


def _check_name(name: str, where: str) -> None:
    if name not in SETTINGS:
        nearest = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0)[0]
        raise StartupError(f"{where} is not a setting; the nearest is {nearest}")


def _as_flag(name: str, value: Any) -> str | list[str]:
    """A Python value as its flag would be typed."""
    if isinstance(value, Mapping):
        value = [f"{key}={_item(item)}" for key, item in value.items()]
    listed = isinstance(value, list | tuple) and name in _LISTS
    if isinstance(value, list | tuple | set) and not listed:
        raise StartupError(f"{name} holds a list or a map; expected one value")
    if type(value) is int and SETTINGS[name].metadata["parse"] is parse_bytes:
        return f"{value}B"
    return _joined(name, [str(item) for item in value] if listed else [str(value)], listed, name)


def _item(value: Any) -> str:
    """A value in a map, where a list keeps its brackets, so that [8] is never read as 8."""
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value)


def _joined(name: str, items: list[str], listed: bool, where: str) -> str | list[str]:
    if name == "steps" and listed and items != ["0"] and len(items) == 1:  # which would be read as a schedule's name
        raise StartupError(f"{where} is a list without step 0")
    return items if name in REPEATABLE else ",".join(items)


def _parse(name: str, value: Any, where: str) -> Any:
    try:
        return SETTINGS[name].metadata["parse"](value)
    except ValueError as expected:
        came = "is not valid" if name == "api_key" else f"is {value!r}"
        raise StartupError(f"{where} {came}; expected {expected}") from None


def _read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise StartupError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _read_file(file: Path) -> dict[str, Any]:
    """Values stay as typed, so that YAML's own guesses (010 is 8, 1:30 is 90) never apply."""
    try:
        root = yaml.compose(_read_text(file), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise StartupError(f"{file}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise StartupError(f"{file} is not YAML text") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{file} must hold lines of the form 'name: value'")

    values: dict[str, Any] = {}
    seen = set()
    for key, node in root.value:
        where = f"{file}, line {key.start_mark.line + 1}: {key.value}"
        name = str(key.value).strip().lstrip("-").replace("-", "_").lower()
        _check_name(name, where)
        if name in seen:
            raise StartupError(f"{where} is set twice")
        seen.add(name)
        if not _is_null(node):
            values[name] = _parse(name, _as_typed(name, node, where), where)
        elif name in ("api_key", "api_key_file"):
            raise StartupError(f"{where} is empty; give it a value, or remove the line to serve without a key")
    return values


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _as_typed(name: str, node: yaml.Node, where: str) -> str | list[str]:
    """A YAML value as its flag would be typed."""

    def scalar(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise StartupError(f"{where} holds a list or a map; expected one value (quote text that starts with {{)")
        return str(node.value)

    def item(node: yaml.Node) -> str:
        is_list = name == "sampling" and isinstance(node, yaml.SequenceNode)
        return _item([*map(scalar, node.value)]) if is_list else scalar(node)

    if name in _MAPS and isinstance(node, yaml.MappingNode):
        return [f"{scalar(key)}={item(value)}" for key, value in node.value]
    listed = isinstance(node, yaml.SequenceNode) and name in _LISTS
    return _joined(name, [*map(scalar, node.value)] if listed else [scalar(node)], listed, where)
