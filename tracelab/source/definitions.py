"""Finds where a module was constructed.

That happened before the trace, often before tracelab was imported, so the answer is read
from the source. Where the source leaves doubt, the answer is None.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tracelab.compat import marimo
from tracelab.records import SourceRange
from tracelab.source.ranges import listing_of
from tracelab.source.rewirings import ANY, Rewiring, Steps, may_lead_to
from tracelab.source.scopes import (
    LAST_LINE,
    ListedChildren,
    assignments,
    callee_of,
    children_in,
    index_of,
    last_name,
    unchained,
)
from tracelab.source.texts import Source, ipython_cells, is_installed, marimo_cells, span_of
from tracelab.source.traits import Traits


class _Found(NamedTuple):
    """An expression that may have constructed a module."""

    source: Source
    scope: ast.AST  # The function or the file around the expression.
    node: ast.expr


class _Maker(NamedTuple):
    """An expression that may have filled a module's place."""

    found: _Found
    is_credible: bool = True  # If not, it only casts doubt on the others.


class _Rewired(NamedTuple):
    """A statement that may have changed what one module holds."""

    change: Rewiring
    value: _Found | None
    is_named: bool  # Whether it names that module, and not just a variable that may hold it.


class Definition:
    """Where a module was constructed, found from its parent or from the variable that holds it.

    Calling it gives the expression that constructed the module, or None. The search runs once.
    It gathers each expression that may have filled the module's place, and takes the only one
    that fits the module.
    """

    def __init__(
        self,
        traits: Traits,
        name: str,
        parent: Definition | None = None,
        caller: tuple[CodeType, int] | None = None,
    ) -> None:
        self.traits, self.cls = traits, traits.cls
        self.name = name
        self.parent = parent
        self.caller = caller  # The code and the line that used a root or an unregistered module.
        self._items: dict[str, Traits] = {}  # Its children that have a number for a name.
        if parent and name.isdigit():
            parent._items[name] = traits

    def __call__(self) -> SourceRange | None:
        found = self._found
        if found is None:
            return None
        return found.source.range(span_of(found.node), getattr(found.scope, "name", "<module>"))

    @cached_property
    def _found(self) -> _Found | None:
        if (parent := self.parent) is None:
            return self._variable()
        is_newer = self.traits.sighting.time > parent.traits.sighting.time and not self.caller
        makers = [] if is_newer else self._first_in(parent)
        for change, value, is_named in parent._rewired:
            if value is None or not self._may_be_at(change, parent):
                continue
            found = self._resolve(value)
            if found and (is_named or callee_of(found.node) == self.cls.__name__):
                # Where it is open which place a layer took, those of the others must be known.
                is_placed = change.key != ANY or is_newer or parent._listed.size is not None
                is_call = isinstance(found.node, ast.Call)
                makers.append(_Maker(found, is_named and is_placed and is_call))
            elif is_named or (change.kind == "attribute" and change.key != ANY):
                makers += self._unknown(value)
        is_alone = len({each.found.node for each in makers}) == 1
        return next((each.found for each in makers if each.is_credible and is_alone), None)

    def _unknown(self, given: _Found) -> list[_Maker]:
        """A parameter, or the result of a helper, can be any module."""
        found = _followed(given)
        is_open = not isinstance(found.node, ast.Constant) and self.traits.fits(found.node)
        return [_Maker(found, False)] * is_open

    def _may_be_at(self, change: Rewiring, parent: Definition) -> bool:
        """Whether the change can have put its value where this module is."""
        if change.kind in ("shift", "append"):
            is_listed = self.name in parent._listed.by_name
            return self.name.isdigit() and (parent._has_shifted or not is_listed)
        if self.name.isdigit() and change.key.removeprefix("-").isdigit():
            has_grown = any(each.change.kind == "append" for each in parent._rewired)
            if parent._has_shifted or (has_grown and int(change.key) < 0):
                return True
            return int(change.key) in (int(self.name), int(self.name) - len(parent._items))
        return change.key in (self.name, ANY)

    @cached_property
    def _places(self) -> list[tuple[Source, ast.AST, int]]:
        """The scopes that may assign a root's variable, nearest first, each with its last line."""
        if self.caller is None:
            return []
        ran, line = self.caller
        if (match := listing_of(ran).match) is None:
            return []
        source, code = match.source, match.code
        if match.alignment:
            line = match.alignment.line_at(line) or 0
        places = [(source, source.definition_of(code), line)]
        # The top level's bytecode is gone, so in an edited file nothing shows that its text ran.
        if code.co_name != "<module>" and not match.alignment:
            places.append((source, source.tree, LAST_LINE))
        if source.document.is_cell:
            places += [
                (cell, cell.tree, LAST_LINE) for cell in ipython_cells() if cell is not source
            ]
        elif marimo.cell_id(ran.co_filename):
            # A variable belongs to one marimo cell. If two assign it, one was deleted.
            cells = [cell for cell in marimo_cells() if any(assignments(cell.tree, self.name))]
            places += [(cell, cell.tree, LAST_LINE) for cell in cells if len(cells) == 1]
        return places

    @cached_property
    def _assignment(self) -> tuple[int, _Found] | None:
        """What a root's variable was last given, and in which of the places."""
        for number, (where, scope, before) in enumerate(self._places):
            for node in assignments(scope, self.name, before):
                # `model = model.to(device)` constructs nothing.
                if ast.unparse(unchained(node)) != self.name:
                    return number, _Found(where, scope, node)
        return None

    def _variable(self) -> _Found | None:
        if self._assignment:
            return self._resolve(self._assignment[1])
        return self._only_constructor(*self._places[0][:2]) if self._places else None

    @cached_property
    def _initialisers(self) -> list[tuple[Source, ast.FunctionDef]]:
        found = []
        for body in self.traits.sighting.initialisers:
            if match := body.listing().match:
                scope = match.source.definition_of(match.code)
                found += [(match.source, scope)] if isinstance(scope, ast.FunctionDef) else []
        return found

    @cached_property
    def _changes(self) -> list[tuple[Rewiring, Source, ast.AST, Steps | None]]:
        """The rewirings in the code that has had this module, with how each scope names it."""
        scopes: list[tuple[Source, ast.AST, Steps | None]] = [
            (source, scope, (_self_in(scope),)) for source, scope in self._initialisers
        ]
        since = self._assignment[0] + 1 if self._assignment else None
        variable = tuple(re.findall(r"\w+", self.name))
        scopes += [(source, scope, variable) for source, scope, _ in self._places[:since]]
        sources = {each[0] for each in self._initialisers} | {each[0] for each in self._places}
        for _, scope, _ in scopes:  # It grows by the helpers that its scopes call.
            called = index_of(scope).calls.keys() - {"__init__", "forward"}
            helpers = [(s, f) for s in sources for name in called for f in s.functions_named(name)]
            helpers += [each for each in _imported(called) if each[0] not in sources]
            scopes += [(s, f, None) for s, f in helpers if all(f is not each[1] for each in scopes)]
        return [
            (change, source, scope, steps)
            for source, scope, steps in scopes
            for change in index_of(scope).rewirings
            # What an `__init__` gives its own module is no change. `_first_in` reads that.
            if change.holder != steps or (source, scope) not in self._initialisers
        ]

    @cached_property
    def _rewired(self) -> list[_Rewired]:
        """What the code of this module, and of those around it, may have done to its children."""
        found: list[_Rewired] = []
        below: Steps = ()  # The path from `outer` to this module.
        outer: Definition | None = self
        # Most lists are plain ones, so only a container that has grown asks who appends.
        by_others = ["attribute", *["item"] * hasattr(self.cls, "__setitem__")]
        by_others += ["shift", "append"] * self._has_other_length
        while outer:
            for change, source, scope, steps in outer._changes:
                holder = change.holder
                value = _Found(source, scope, change.value) if change.value else None
                if steps and holder[: len(steps)] == steps:
                    if may_lead_to(holder[len(steps) :], below):
                        found.append(_Rewired(change, value, True))
                elif change.kind in by_others:
                    if may_lead_to(holder[1:], self._path[len(self._path) - len(holder) + 1 :]):
                        found.append(_Rewired(change, value, False))
            below, outer = (outer.name, *below), outer.parent
        return found

    @cached_property
    def _path(self) -> Steps:
        return (*self.parent._path, self.name) if self.parent else (self.name,)

    @cached_property
    def _listed(self) -> ListedChildren:
        """What its constructor's arguments say of its children."""
        node = self._found and self._found.node
        if not isinstance(node, ast.Call) or callee_of(node) != self.cls.__name__:
            return ListedChildren({})
        listed = children_in(node)
        # A class of the user's can do anything with its arguments.
        return listed._replace(size=None) if self.traits.sighting.initialisers else listed

    @property
    def _has_other_length(self) -> bool:
        return bool(self._items) and self._listed.size not in (None, len(self._items))

    @cached_property
    def _has_shifted(self) -> bool:
        """Whether its items may no longer have the numbers that its constructor gave them."""
        kinds = [each.change.kind for each in self._rewired if each.is_named]
        has_grown = "append" in kinds and len(self._items) > (self._listed.size or 0)
        return "shift" in kinds or (self._has_other_length and not has_grown)

    def _first_in(self, parent: Definition) -> list[_Maker]:
        """What may have made this module as its parent was made."""
        for source, method in parent._initialisers:
            nodes = assignments(method, f"{_self_in(method)}.{self.name}")
            if found := self._choose([_Found(source, method, node) for node in nodes]):
                return [_Maker(found)]
        container, listed = parent._found, parent._listed
        if container and isinstance(container.node, ast.Subscript):
            return []  # A slice has the children of another container.
        has_moved = self.name.isdigit() and parent._has_shifted and bool(listed.by_name)
        own = listed.by_name.get(self.name, listed.for_all)
        makers = []
        for node in listed.by_name.values() if has_moved else filter(None, [own]):
            assert container is not None
            if found := self._resolve(given := container._replace(node=node)):
                fitting = (item for item in parent._items.values() if item.fits(found.node))
                makers.append(_Maker(found, not has_moved or len([*fitting]) == 1))
            elif listed.size is not None:
                makers += self._unknown(given)
        if makers or has_moved or (own and listed.size is not None):
            return makers
        places: list[tuple[Source, ast.AST]] = [container[:2]] if container else []
        for source, scope in [*parent._initialisers, *places]:
            found = self._only_constructor(source, scope)
            if found and found.node not in listed.by_name.values():
                if not index_of(scope).is_kept_elsewhere(found.node, self._names()):
                    return [_Maker(found)]
        return []

    def _names(self) -> set[str]:
        """Its own, and those of the modules around it."""
        return set(map(last_name, self._path))

    def _choose(self, candidates: list[_Found]) -> _Found | None:
        resolved = [found for candidate in candidates if (found := self._resolve(candidate))]
        exact = [found for found in resolved if callee_of(found.node) == self.cls.__name__]
        return next((group[0] for group in (exact, resolved) if len(group) == 1), None)

    def _resolve(self, given: _Found) -> _Found | None:
        """Follow variables and conditionals to a call that can have made the module."""
        found = _followed(given)
        if isinstance(node := found.node, ast.IfExp):
            return self._choose([found._replace(node=node.body), found._replace(node=node.orelse)])
        is_fit = isinstance(node, ast.Call | ast.Subscript) and self.traits.fits(node)
        return found if is_fit else None

    def _only_constructor(self, source: Source, scope: ast.AST) -> _Found | None:
        calls = index_of(scope).calls.get(self.cls.__name__, [])
        return self._resolve(_Found(source, scope, calls[0])) if len(calls) == 1 else None


def _imported(names: set[str]) -> Iterator[tuple[Source, ast.AST]]:
    """The functions of these names in the user's own files."""
    modules = _own_module_names(len(sys.modules), next(reversed(sys.modules)))
    for namespace in map(_namespace_of, modules):
        for name in sorted(names & namespace.keys()):
            item = namespace[name]
            if type(item) is FunctionType and item.__globals__ is namespace:
                if match := listing_of(item.__code__, namespace).match:
                    yield match.source, match.source.definition_of(match.code)


_own_modules: list[str] = []
_known_modules: set[str] = set()


@lru_cache(maxsize=1)
def _own_module_names(count: int, newest: str) -> list[str]:
    """The imported files that are neither installed nor tracelab's. An import changes the key."""
    for name in sorted(sys.modules.keys() - _known_modules):
        _known_modules.add(name)
        file = _namespace_of(name).get("__file__")
        if type(file) is str and not is_installed(file) and name.partition(".")[0] != "tracelab":
            _own_modules.append(name)
    return _own_modules


def _namespace_of(name: str) -> dict[str, Any]:
    """Any other kind of module may import something when it is asked."""
    return vars(module) if type(module := sys.modules.get(name)) is ModuleType else {}


def _followed(found: _Found) -> _Found:
    """Through the variables that its scope assigned on earlier lines."""
    node = unchained(found.node)
    while isinstance(node, ast.Name):
        if (earlier := next(assignments(found.scope, node.id, node.lineno - 1), None)) is None:
            break
        node = unchained(earlier)
    return found._replace(node=node)


def _self_in(method: ast.FunctionDef) -> str:
    return method.args.args[0].arg if method.args.args else "self"
