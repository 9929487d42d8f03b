"""The floor plan of docs/architecture.md: the rooms, which way imports run, and the released import paths."""

import ast
import importlib
import subprocess
import sys
from functools import cache

import pytest

from tasks.moved import MOVED
from tests.cli import ROOT

TASKS = ("depth", "polygons", "hmr", "reconstruction")
FILES = [*ROOT.glob("*.py"), *(path for top in ("common", "tasks", "examples") for path in (ROOT / top).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in FILES}


@cache
def imports_of(module):
    """The project's modules that one imports, anywhere in its file."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    assert not names & (MOVED.keys() - MODULES.keys()), f"{module} uses a released path that has moved"
    return names & MODULES.keys()


def reached_from(package):
    """Every module that a package's modules import, also through others."""
    found = {name for name in MODULES if within(name, package)}
    assert found, package
    waiting = list(found)
    while waiting:
        new = imports_of(waiting.pop()) - found
        found |= new
        waiting += new
    return found


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("common", []),
        ("tasks.vision", []),
        ("examples", []),
        ("quartet", []),  # it imports one task, by name, when it knows which
        *((f"tasks.{task}", []) for task in TASKS),
        *((f"train_{task}", [f"tasks.{task}"]) for task in TASKS),
    ],
)
def test_imports_run_one_way(package, allowed):
    shared = ["tasks.vision", "tasks.moved"] if package.startswith(("tasks", "train_")) else []
    assert [name for name in reached_from(package) if not within(name, package, "common", *shared, *allowed)] == []


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("room", "closed"),
    [("model", ["data", "predict"]), ("data", ["model"]), ("geometry", ["data", "model", "predict"])],
)
def test_rooms_keep_apart(task, room, closed):
    others = [f"tasks.{task}.{other}" for other in closed]
    assert [name for name in reached_from(f"tasks.{task}.{room}") if within(name, *others)] == []


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_the_same_rooms_and_a_short_script(task):
    rooms = "batch data.formats data.records data.splits data.dataset data.checks data.demo geometry model.network"
    rooms += " losses metrics predict.predictor predict.export predict.pictures"
    assert [room for room in rooms.split() if f"tasks.{task}.{room}" not in MODULES] == []
    assert len(MODULES[f"train_{task}"].read_text().splitlines()) <= 400


def test_a_released_path_is_the_same_module():
    for old, new in MOVED.items():
        if old not in MODULES:  # otherwise it is a package now, and offers the module's names
            assert importlib.import_module(old) is importlib.import_module(new)
            assert sys.modules[new].__spec__.name == new


def test_loading_a_model_imports_its_task_alone():
    weights = ROOT / "tests" / "format_1" / "half_finished" / "hmr" / "finished" / "model.safetensors"
    program = "import quartet, sys; quartet.load(sys.argv[1], 'cpu'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program, weights], cwd=ROOT, capture_output=True, text=True, check=True
    )
    modules = loaded.stdout.split()
    assert [task for task in TASKS if f"tasks.{task}" in modules or f"train_{task}" in modules] == ["hmr"]
    assert "train_hmr" not in modules
