"""A YAML or JSON file of settings. Values stay as typed, so YAML's guesses (010 is 8, 1:30 is 90) never apply."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from dreamserve.errors import StartupError


def read_settings_file(file: Path, spelling: Callable[[str], str] = str) -> dict[str, Any]:
    """Maps, lists, text and None. `spelling` makes the outermost keys uniform."""

    def plain(node: yaml.Node, spelling: Callable[[str], str] = str) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return None if node.tag.endswith(":null") else node.value
        values = {}
        for key, value in node.value:
            if (name := spelling(str(key.value))) in values:
                raise StartupError(f"{file}, line {key.start_mark.line + 1}: {key.value} is set twice")
            values[name] = plain(value)
        return values

    try:
        content = file.read_bytes()  # JSON may be indented with tabs, and YAML may not
        root = yaml.compose(
            content.replace(b"\t", b" ") if file.suffix.lower() == ".json" else content, yaml.SafeLoader
        )
        values = root and plain(root, spelling)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise StartupError(f"{file}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"{file} is not UTF-8 text, or not YAML") from None
    if not isinstance(values, dict | None):
        raise StartupError(f"{file} must hold a map, as lines of the form 'name: value'")
    return values or {}
