"""The direction of imports, and the names that a release has promised."""

import ast
import dataclasses
import graphlib
import importlib
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from tests.support.episodes import ROOT

# Each part may import only those in later rows. A file that is named here has that place, and not its folder's.
LAYERS = [
    {"__main__"},
    {"cli", "__init__"},
    {"bench", "evaluation"},
    {"server"},
    {"page"},
    {"fleet"},
    {"engine"},
    {"recording", "planning.dry_run", "planning.estimate"},
    {"sessions", "runner"},
    {"protocol", "planning", "loading.families"},
    {"config", "choices", "video"},
    {"checkpoint", "policy"},
    {"loading", "robot", "recipe"},
    {"errors", "units", "parsers"},
]
FOR_FAMILIES = {"policy", "robot", "recipe", "checkpoint", "errors", "choices"}


def import_graph():
    """By module, every module of ours that it imports, lazily or not."""
    files = {}
    for root in (ROOT, ROOT / "models"):
        for path in root.glob("dreamserve*/**/*.py"):
            files[".".join(path.relative_to(root).with_suffix("").parts)] = path
    graph = {}
    for module, path in files.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
        graph[module] = named & files.keys()
    return graph


def test_imports_run_one_way_and_never_in_a_circle():
    graph, depth = import_graph(), {part: row for row, parts in enumerate(LAYERS) for part in parts}
    assert "dreamserve.server.launch" in graph["dreamserve.cli.serve"]  # a lazy import
    graphlib.TopologicalSorter(graph).prepare()

    def part_of(module):
        path = module.partition(".")[2]
        return path if path in depth else path.partition(".")[0]

    for module, imported in graph.items():
        package, part = module.partition(".")[0], part_of(module)
        for other in imported:
            other_package, other_part = other.partition(".")[0], part_of(other)
            if package == "dreamserve":
                in_one_folder = module.split(".")[1] == other.split(".")[1]
                allowed = other_package == package and (in_one_folder or depth[other_part] > depth[part])
            else:
                allowed = other_package in (package, "dreamserve_wan") or other_part in FOR_FAMILIES
            assert allowed, f"{module} imports {other}"


@pytest.mark.slow
def test_what_each_part_leaves_unimported():
    program = """
        import sys
        def without(*names):
            assert not (found := set(names) & set(sys.modules)), found
        import dreamserve
        without("numpy", "yaml")
        import dreamserve.protocol.openpi, dreamserve.sessions.sessions
        without("torch", "av", "fastapi", "pydantic")
        sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "websockets", "pydantic", "ray"]))
        with dreamserve.load("demo", device="cpu", steps=[0]) as policy:
            assert policy.robot["actions"]["shape"] == [24, 8]
    """
    result = subprocess.run([sys.executable, "-c", f"if True:{program}"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_server_names_no_model_and_no_robot():
    internals = re.compile(r"dreamzero|droid|umt5|unipc|\bvae\b|\bwan2?\b|guidance|latent|denois", re.I)
    sources = [path for path in (ROOT / "dreamserve").rglob("*") if path.suffix in (".py", ".js", ".html", ".css")]
    assert len(sources) > 60
    assert {path.name: found for path in sources if (found := internals.findall(path.read_text()))} == {}


# As released at 3badbc0: each name, with its fields in order or its methods. Later releases may only add at the end.
RELEASED = {
    "policy": {
        "Arrays": "",
        "Adapter": "",
        "ModelOptions": "steps tokenizer embodiment prompt_template base adapters noise layers dry",
        "Placement": "device dtype fp8 compile offload rank ranks",
        "Footprint": "weight_bytes working_bytes layers block_tokens width window_blocks resting_blocks offloadable "
        "offloadable_bytes",
        "Request": "inputs sampling adapter return_video",
        "BlockNeed": "total reused kept",
        "Lease": "keys values blocks filled stage",
        "Outcome": "journal actions context_frames video",
        "View": "camera left top width height",
        "Picture": "pixels views",
        "Model": "step baseline",
        "Policy": "recipe trained supports warm_up_sampling assumptions footprint prepare blocks load picture",
    },
    "robot": {
        "Camera": "key height width aliases optional",
        "StateField": "key low high aliases",
        "ActionField": "name width state_key",
        "Robot": "name cameras state actions horizon fps frames action_space prompt_aliases renumbering",
        "Observation": "frames state prompt",
        "sample_observation": "",
    },
    "recipe": {"Parameter": "default expected parse", "Recipe": "", "number": "", "integer": "", "defaults": ""},
    "checkpoint": {"Shapes": "", "Checkpoint": "find path json shapes open_shard"},
    "errors": dict.fromkeys(
        ["StartupError", "Refusal", "StepError", "Dropped", "DeviceLost", "CompileError", "one_line"], ""
    ),
}


@pytest.mark.parametrize("module", RELEASED)
def test_the_released_names_stay(module):
    for name, members in RELEASED[module].items():
        released, members = getattr(importlib.import_module(f"dreamserve.{module}"), name), members.split()
        if dataclasses.is_dataclass(released):
            fields = dataclasses.fields(released)
            assert [field.name for field in fields[: len(members)]] == members
            for added in fields[len(members) :]:
                assert {added.default, added.default_factory} != {dataclasses.MISSING}, f"{name}.{added.name}"
        elif members:
            assert all(hasattr(released, member) for member in members)
            assert getattr(released, "__abstractmethods__", set()) <= set(members)


def test_the_released_entry_points_stay():
    released = {
        ("console_scripts", "dreamserve"): "dreamserve.cli:main",
        ("dreamserve.families", "VLA"): "dreamserve_dreamzero.policy:open_checkpoint",
        ("dreamserve.models", "demo"): "dreamserve_dreamzero.untrained:demo",
        ("dreamserve.models", "random-14b"): "dreamserve_dreamzero.untrained:random_14b",
    }
    for (group, name), target in released.items():
        assert entry_points(group=group)[name].value == target and callable(entry_points(group=group)[name].load())
