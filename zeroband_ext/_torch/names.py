"""The kinds of name that `compat` lists, and how each is checked against the torch in use."""

import importlib
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple


def find(path: str) -> Any:
    """Takes "module" or "module:Class.name". Raises ImportError or AttributeError."""
    module, _, inside = path.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, inside.split(".")):
        found = getattr(found, name)
    return found


def owner_of(path: str) -> tuple[Any, str]:
    module, _, inside = path.partition(":")
    outer, _, name = inside.rpartition(".")
    return find(f"{module}:{outer}"), name


def shown(path: str) -> str:
    return path.replace(":", ".")


class Name(NamedTuple):
    """Something in a module or class.

    `takes` lists a function's leading parameters. Those after `*` may stand anywhere. Any others
    must have defaults, unless the list ends with `...`.
    `called_by` is a public function or class whose code must still lead to the name, because a
    patch on a function that torch has stopped calling would do nothing, in silence.
    """

    path: str
    takes: str | None = None
    called_by: str | None = None

    @property
    def short(self) -> str:
        return shown(self.path).rpartition(".")[2]

    def __str__(self) -> str:
        return shown(self.path) + ("" if self.takes is None else f"({self.takes})")

    def problem(self) -> str | None:
        try:
            found = find(self.path)
        except (ImportError, AttributeError):
            return f"{shown(self.path)} is missing"
        if self.takes is not None and not _accepts(found, self.takes):
            return f"{shown(self.path)} no longer takes ({self.takes})"
        if self.called_by is not None and self.short not in _mentions(self.called_by):
            return f"{shown(self.path)} is no longer called by {shown(self.called_by)}"
        return None


class Fields(NamedTuple):
    """Attributes of instances, or inner functions. The code at `path` must still mention them."""

    path: str
    names: str

    def __str__(self) -> str:
        return f"in {shown(self.path)}: {self.names}"

    def problem(self) -> str | None:
        mentioned = _mentions(self.path)
        missing = [name for name in self.names.split(", ") if name not in mentioned]
        return f"{shown(self.path)} no longer has {', '.join(missing)}" if missing else None


def _accepts(function: Any, takes: str) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if parameters and not named:
        return True  # Another library's wrapper, which passes everything on.
    words = [word for word in takes.split(", ") if word not in ("", "...")]
    leading = words[: words.index("*")] if "*" in words else words
    positional = [each.name for each in named if each.kind != each.KEYWORD_ONLY]
    required = {each.name for each in named if each.default is each.empty}
    return (
        positional[: len(leading)] == leading
        and {*words} - {"*"} <= {each.name for each in named}
        and (takes.endswith("...") or required <= {*words})
    )


def _mentions(path: str) -> set[str]:
    """The names in the code at `path`, and in the functions of its module that it leads to."""
    try:
        start = find(path)
    except (ImportError, AttributeError):
        return set()
    names: set[str] = set()
    waiting, seen = [start], {}
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, ModuleType):
            waiting += [x for x in vars(each).values() if _home_of(x) == each.__name__]
        elif isinstance(each, type):
            names.update(vars(each))
            waiting += each.__bases__  # Another library may have put its subclass in torch's place.
            waiting += [x for x in vars(each).values() if not isinstance(x, type | ModuleType)]
        elif isinstance(each, FunctionType):
            own = set(_names_in(each.__code__))
            names |= own
            waiting += _functions_behind(each, own)
        elif isinstance(each, property):
            waiting.append(each.fget)
        elif isinstance(each, staticmethod | classmethod):
            waiting.append(each.__func__)
        elif callable(each):
            waiting += [getattr(each, name, None) for name in ("__wrapped__", "func")]
    return names


def _home_of(thing: Any) -> str | None:
    return thing.__module__ if type(thing) is FunctionType or inspect.isclass(thing) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant.co_name
            yield from _names_in(constant)


def _functions_behind(function: FunctionType, names: set[str]) -> Iterator[Any]:
    """What it wraps, and what it calls in its own module. Other libraries' wrappers are crossed."""
    yield getattr(function, "__wrapped__", None)
    for cell in function.__closure__ or ():
        try:
            if isinstance(cell.cell_contents, FunctionType):
                yield cell.cell_contents
        except ValueError:  # An empty cell.
            continue
    module = function.__globals__.get("__name__", "")
    for name in names:
        called = function.__globals__.get(name)
        if type(called) is FunctionType and (
            called.__module__ == module or not module.startswith("torch.")
        ):
            yield called
