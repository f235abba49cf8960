"""Loads the rules in data/*.toml. docs/doctor.md describes their fields."""

import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from perfkit.doctor.patterns import Pattern, squash
from perfkit.findings import Severity

Role = Literal["fact", "harmless", "failure", "symptom"]

# Where two rules match the same words, the earlier role wins, then the earlier rule.
_ROLES: tuple[Role, ...] = ("fact", "harmless", "failure", "symptom")
_WORD = re.compile("[a-z]+")


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    role: Role
    id: str = ""
    patterns: tuple[Pattern, ...]
    details: tuple[Pattern, ...] = ()
    message: str = ""
    fix: str = ""
    severity: Severity = "error"
    in_errors_only: bool = False
    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    explains: tuple[str, ...] = ()
    follows: Literal["", "error", "load-failure"] = ""
    example: str


@cache
def all_rules() -> tuple[Rule, ...]:
    folder = files("perfkit.doctor") / "data"
    sources = sorted((f for f in folder.iterdir() if f.name.endswith(".toml")), key=str)
    documents = [tomllib.loads(source.read_text(encoding="utf-8")) for source in sources]
    return tuple(
        _rule(role, entry)
        for role in _ROLES
        for document in documents
        for entry in document.get(role, ())
    )


def _rule(role: Role, entry: dict[str, Any]) -> Rule:
    for key in ("patterns", "details"):
        entry[key] = tuple(map(Pattern, entry.get(key, ())))
    for key in ("when", "unless", "explains"):
        entry[key] = tuple(entry.get(key, ()))
    return Rule(role=role, **entry)


def could_match(line: str) -> bool:
    """A quick test, which holds for every line that holds a whole match of some pattern."""
    anchors = _anchors_by_keyword()
    keywords = anchors.keys() & _WORD.findall(line.lower())
    squashed = squash(line) if keywords else ""
    return any(anchor in squashed for keyword in keywords for anchor in anchors[keyword])


@cache
def _anchors_by_keyword() -> dict[str, set[str]]:
    anchors = defaultdict(set)
    for rule in all_rules():
        for pattern in rule.patterns:
            anchors[pattern.keyword].add(pattern.anchor)
    return dict(anchors)
