"""The commands, flags, names and keys that people's programs rely on.

Adding to interface.json is a promise for years. Nothing is ever taken out of it.
"""

import inspect
import json
from pathlib import Path

import click

import perfkit
from perfkit.api import Run
from perfkit.cli.main import COMMANDS, cli
from testbed import harness

HERE = Path(__file__).parent


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(f"{p.name}{'=' * (p.default is not p.empty)}" for p in parameters)


def schema_keys(node):
    if isinstance(node, list):
        return {key for item in node for key in schema_keys(item)}
    if not isinstance(node, dict):
        return set()
    return {*node.get("properties", ()), *schema_keys(list(node.values()))}


def interface():
    commands = {name: cli.get_command(click.Context(cli), name) for name in COMMANDS}
    functions = [perfkit.run, perfkit.load_run, perfkit.compare, perfkit.diagnose, perfkit.Finding]
    functions += [perfkit.Scenario.from_file, perfkit.Scenario.from_dict]
    schema = json.loads(harness.cli("init", "--schema").stdout)
    sections = schema.pop("$defs") | {"Scenario": schema}
    return {
        "all": sorted(perfkit.__all__),
        "functions": {each.__name__: parameters_of(each) for each in functions},
        "run": [name for name in vars(Run) if not name.startswith("_")],
        "commands": {n: " ".join(o for p in c.params for o in p.opts) for n, c in commands.items()},
        "scenario": {name: " ".join(sorted(schema_keys(each))) for name, each in sections.items()},
    }


def test_the_interface_is_the_promised_one():
    assert interface() == json.loads((HERE / "interface.json").read_text())


def test_every_scenario_key_is_in_a_stored_scenario_and_in_the_manual():
    keys = " ".join(json.loads((HERE / "interface.json").read_text())["scenario"].values()).split()
    stored = "".join(path.read_text() for path in HERE.glob("*/scenarios/*.yaml"))
    manual = "".join(
        (HERE.parents[1] / "docs" / page).read_text() for page in ("scenarios.md", "ci.md")
    )
    assert [key for key in keys if f"{key}:" not in stored] == []
    assert [
        key
        for key in keys
        if not any(f in manual for f in (f"`{key}`", f"{key}:", f" {key},", f" {key}}}"))
    ] == []
