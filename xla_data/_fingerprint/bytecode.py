"""Finds out what code does with each of its variables, by following values through its bytecode.

Source is not always there to parse. A variable is a global or closure variable ("name"), an
attribute of any object (".name"), or a string constant ("'text"). A use that is not recognised
counts as a read, which can only make a key change more often.
"""

import dis
import functools
import re
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

_WRITE_MODE = re.compile(r"[wax][bt]?")
_WRITERS = re.compile(r"_?(save|write|dump|record|log|touch$|mkdir$|makedirs$|to_(csv|json)$)")
_READERS = re.compile(r"load|read|open|connect")
_PRINTERS = re.compile(r"(print|debug|info|warn|warning|error|exception)$")
_PATH_BUILDERS = re.compile(r"(join|joinpath|Path|str|format|fspath|with_\w+|\w+path|dirname)$")
_EMPTY_CONTAINERS = re.compile(r"(dict|list|set|\w+Dict|WeakValueDictionary)$")
_NO_RESULT = ("POP_", "JUMP", "STORE_", "DELETE_", "END_", "RETURN_", "RAISE_", "RERAISE")
_NO_EFFECT = ("NOP", "RESUME", "EXTENDED_ARG", "KW_NAMES", "TO_BOOL", "MAKE_CELL", "NOT_TAKEN")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


@dataclass
class Usage:
    """Sets of variables. One that is used in several ways is in several."""

    read: set[str] = field(default_factory=set)
    tested: set[str] = field(default_factory=set)
    """Compared with None, tested for truth or printed: its value matters, but no file it names."""
    output: set[str] = field(default_factory=set)
    """Names a file that is written."""
    counted: set[str] = field(default_factory=set)
    """As in `name += x`, `name[key] += x` or `name.total += x`."""
    appended: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    """Assigned anything but an empty value, or given an item."""
    imports: set[str] = field(default_factory=set)
    called_bare: set[str] = field(default_factory=set)
    """Called with no arguments, as a generator is that seeds itself."""

    def update(self, other: "Usage") -> None:
        for each in fields(self):
            getattr(self, each.name).update(getattr(other, each.name))

    @property
    def loaded(self) -> set[str]:
        return self.read | self.tested | self.output | self.counted | self.appended

    def only_adds_to(self, variable: str, value: Any) -> bool:
        """Whether it is a counter or a log, which cannot change what the code returns."""
        if variable in self.read or variable in self.tested:
            return False
        if variable in self.appended:
            return type(value).__name__ in ("list", "set", "deque", "ListProxy")
        return variable in self.counted

    def only_writes_to(self, variable: str) -> bool:
        return variable in self.output and variable not in self.read


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """This code, and that of the functions and classes defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def usage_of(code: types.CodeType) -> Usage:
    """Of this code and all that is nested in it."""
    usage = Usage()
    for each in nested(code):
        usage.update(own_usage(each))
    return usage


@functools.lru_cache(maxsize=4096)
def own_usage(code: types.CodeType) -> Usage:
    return _Interpreter().run(code)


@dataclass(frozen=True)
class _Value:
    """What is known of a value on the stack."""

    variable: str = ""
    """Set if it is just that variable's value."""
    loads: tuple[int, ...] = ()
    """The loads that it was built from. The last is that of `variable`."""
    constant: Any = ...
    empty: bool = False
    augmented: bool = False
    owner: "_Value | None" = None
    """Of an attribute."""
    parts: "tuple[_Value, ...]" = ()
    """The items of a tuple, or the function and arguments of a call."""
    called: bool = False


_UNKNOWN, _NULL = _Value(), _Value("null")


class _Interpreter:
    """One pass in the order of the instructions. Those it does not know keep the stack's height."""

    def __init__(self) -> None:
        self._usage = Usage()
        self._stack: list[_Value] = []
        self._variables: list[str] = []
        self._roles: list[str] = []
        """For each load, a field of `Usage`, a local variable that took the value, or ""."""

    def run(self, code: types.CodeType) -> Usage:
        at_target: dict[int, list[_Value]] = {}
        falls_through, postponed = True, 0
        for step in dis.get_instructions(code):
            if not falls_through:
                self._stack = at_target.get(step.offset, [])
            elif (other := at_target.get(step.offset)) and self._stack[-1:] not in ([], other[-1:]):
                first, second = other[-1], self._stack.pop()
                self._stack.append(_Value(empty=first.empty and second.empty))
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            if step.opname == "PRECALL":  # Python 3.11 books a call's arguments here.
                postponed = effect
                continue
            self._execute(step, effect + postponed)
            postponed = 0
            if "JUMP" in step.opname:
                at_target[step.argval] = list(self._stack)
            falls_through = not step.opname.startswith(("JUMP_FORWARD", "JUMP_ABS", "RETURN_"))
        return self._summary()

    def _summary(self) -> Usage:
        roles_of_local = defaultdict(set)
        for variable, role in zip(self._variables, self._roles, strict=True):
            roles_of_local[variable].add(role)
        for variable, role in zip(self._variables, self._roles, strict=True):
            if role.startswith("$"):
                role = "output" if roles_of_local[role] == {"output"} else "read"
            if role and not variable.startswith("$"):
                getattr(self._usage, role).add(variable)
        return self._usage

    def _pop(self, count: int) -> list[_Value]:
        return [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)][::-1]

    def _load(self, variable: str, owner: _Value | None = None) -> _Value:
        self._variables.append(variable)
        self._roles.append("read")
        return _Value(
            variable, (*(owner.loads if owner else ()), len(self._roles) - 1), owner=owner
        )

    def _mark(self, role: str, *values: _Value) -> None:
        """Of the variables themselves. Their owners are still read."""
        for value in values:
            if value.variable and value.loads:
                self._roles[value.loads[-1]] = role

    def _mark_sources(self, role: str, *values: _Value) -> None:
        for load in (load for value in values for load in value.loads):
            self._roles[load] = role

    def _execute(self, step: dis.Instruction, effect: int) -> None:
        name, argument, push = step.opname, step.argval, self._stack.extend
        if name in _NO_EFFECT:
            return
        if "_FAST" in name and isinstance(argument, tuple):  # Two instructions in one
            for part, local in zip(re.findall("LOAD|STORE", name), argument, strict=True):
                self._variable(f"{part}_FAST", local, 1)
        elif re.fullmatch(r"(LOAD|STORE)_(FAST\w*|GLOBAL|NAME|DEREF)", name):
            self._variable(name, argument, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push([self._constant(argument)])
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            owner = self._pop(3 if "SUPER" in name else 1)[0]
            push([self._load(f".{argument}", owner), *[_NULL] * (effect in (1, -1))])
        elif name == "PUSH_NULL":
            push([_NULL])
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            top = self._pop(argument or effect)
            push([*top, *top[:effect]])
        elif name == "SWAP":
            first, *middle, last = self._pop(argument)
            push([last, *middle, first])
        elif name in _ROTATIONS:
            *rest, last = self._pop(_ROTATIONS[name])
            push([last, *rest])
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self._pop(1)
            known = len(whole.parts) == argument and not whole.called
            push(reversed(whole.parts if known else [_UNKNOWN] * argument))
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            value, owner, *_ = self._pop(-effect)
            if value.augmented:
                self._mark("counted", owner)
            elif name == "STORE_SUBSCR":
                self._usage.filled.add(owner.variable)
            if name == "STORE_ATTR":
                self._assign(f".{argument}", value)
        elif name == "IMPORT_NAME":
            level, _ = self._pop(2)
            self._usage.imports.add("." * (level.constant or 0) + argument)
            push([_UNKNOWN])
        elif name == "IMPORT_FROM":
            push([self._load(f".{argument}")])
        elif name.startswith("CALL") and "INTRINSIC" not in name:
            push([self._call([each for each in self._pop(1 - effect) if each is not _NULL])])
        elif name == "POP_TOP":
            self._discard(*self._pop(1))
        elif name.startswith("POP_JUMP"):
            self._mark("tested", *self._pop(1))
        elif name.startswith(_NO_RESULT):
            self._pop(-effect)
        elif effect > 0:
            push([_Value(empty=name.startswith("BUILD_"))] * effect)
        else:
            push([self._operation(step, self._pop(1 - effect))])

    def _constant(self, constant: Any) -> _Value:
        value = self._load(f"'{constant}") if type(constant) is str else _UNKNOWN
        items = constant if type(constant) in (tuple, frozenset) else ()
        empty = type(constant) is not bytes and constant in (None, 0, -1, "", ())
        return replace(value, constant=constant, empty=empty, parts=(*map(self._constant, items),))

    def _variable(self, name: str, variable: str, effect: int) -> None:
        variable = f"${variable}" if "_FAST" in name else variable
        if name.startswith("LOAD"):
            self._stack += [self._load(variable), *[_NULL] * (effect - 1)]
        elif "_FAST" in name:
            self._mark_sources(variable, *self._pop(1))
        else:
            self._assign(variable, *self._pop(1))

    def _assign(self, variable: str, value: _Value) -> None:
        if value.augmented and value.parts[0].variable == variable:
            self._mark("counted", value.parts[0])
        elif not value.empty:
            self._usage.filled.add(variable)

    def _operation(self, step: dis.Instruction, operands: list[_Value]) -> _Value:
        name = step.opname
        if name.startswith("INPLACE_") or (name == "BINARY_OP" and step.argrepr.endswith("=")):
            return _Value(augmented=True, parts=(*operands,))
        if name == "IS_OP":
            self._mark("tested", *operands)
        if name == "BUILD_TUPLE":
            return _Value(parts=(*operands,))
        if name.startswith(("BINARY_", "FORMAT_", "BUILD_STRING", "CONVERT_VALUE")):
            repeated = operands[0].empty and "*" in step.argrepr + name.replace("MULTIPLY", "*")
            return _Value(loads=sum((each.loads for each in operands), ()), empty=repeated)
        return _Value(empty=name == "BUILD_LIST" and operands[0].empty)  # As in [None] * n

    def _call(self, parts: list[_Value]) -> _Value:
        function, *arguments = parts or [_UNKNOWN]
        name, owner = function.variable.lstrip(".$"), function.owner or _UNKNOWN
        constants = [each.constant for each in arguments[function.owner is None :]]
        texts = [each for each in constants if type(each) is str]
        flags = {self._variables[load] for each in arguments for load in each.loads}
        if name.endswith("open") and (
            any(map(_WRITE_MODE.fullmatch, texts)) or ".O_WRONLY" in flags
        ):
            self._mark_sources("output", function, *arguments)
            return _UNKNOWN
        if name in ("getattr", "hasattr") and texts:
            self._mark("", function)
            return self._load(f".{texts[0]}")
        if not arguments:
            self._usage.called_bare.add(name)
        if name in ("setdefault", "update"):
            self._usage.filled.add(owner.variable)
        elif name == "get_lock":
            self._mark("counted", owner)
        builds_path = _PATH_BUILDERS.match(name) is not None
        loads = sum((each.loads for each in [owner, *arguments]), ()) if builds_path else ()
        empty = name == "defaultdict" or bool(_EMPTY_CONTAINERS.match(name) and not arguments)
        return _Value(loads=loads, empty=empty, parts=(function, *arguments), called=True)

    def _discard(self, result: _Value) -> None:
        """A call whose result is dropped is made for its side effect."""
        if not result.called:
            return
        function, *arguments = result.parts
        name, owner = function.variable.lstrip(".$"), function.owner or _UNKNOWN
        if name in ("append", "add", "extend"):
            self._mark("appended", owner)
        elif _PRINTERS.match(name):
            self._mark("tested", *arguments)
        elif _WRITERS.match(name):
            self._mark_sources("output", owner, *arguments)
        elif not _READERS.search(name):
            self._mark("output", *(each for each in arguments if "log" in each.variable.lower()))
