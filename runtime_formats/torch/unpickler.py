"""A pickle reader that imports nothing and runs nothing.

The standard unpickler cannot be made safe by `find_class` alone: it sizes its memo and its strings by numbers in the
file, overflows the C stack on a deeply nested key, and lets the file set attributes of whatever it is handed.
"""

from __future__ import annotations

import pickle as op
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any

from ...common import limits
from ...common.errors import InputError, damaged


class Record:
    """Stands for a class or function that the pickle names, or for the result of calling one."""

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: list[Any] = []
        """What was appended, and the (key, value) pairs that were assigned."""

    def __repr__(self) -> str:
        return f"<{self.name[:100]}>"


class Unpickler:
    """Reads protocols 2 to 5. Sets become lists, and whatever `call` does not know becomes a `Record`."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        self._stream, self._read = stream, stream.read
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._encoded: dict[str, bytes] = {}
        self._string_bytes = 0
        self._globals = 0
        self._most_bytes, self._most_steps = limits.PICKLE_BYTES, limits.PICKLE_STEPS
        self._actions = _ACTIONS

    def load(self) -> Any:
        """The next object of the stream."""
        self._memo, start = {}, self._stream.tell()
        try:
            self._run()
            value = self._stack.pop()
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error):
            raise damaged(self.name, "its pickle is malformed or cut short") from None
        self._check_size(self._stream.tell() - start)
        self._check_depth(value)
        return value

    def persistent(self, identifier: Any) -> Any:
        return Record("persistent id", (identifier,))

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        """Nothing here copies an argument twice, or a short file could fill the memory."""
        match name, args:
            case "collections.defaultdict", _:
                return {}
            case "collections.OrderedDict", ():
                return {}
            case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                made = {_key(key): value for key, value in pairs}
                pairs.clear()
                return made
            case "builtins.set" | "builtins.frozenset" | "builtins.list", (list(items),):
                return items
            case "_codecs.encode", (str(text), "latin1"):
                return self._encoded.get(text) or self._encoded.setdefault(text, text.encode("latin1"))
        return Record(name, args)

    def _run(self) -> None:
        read, memo, actions, from_bytes = self._read, self._memo, self._actions, int.from_bytes
        for _ in range(self._most_steps):
            code = read(1)
            if code == op.LONG_BINPUT:  # This and the next two are among the commonest steps, so they save a call.
                memo[from_bytes(read(4), "little")] = self._stack[-1]
            elif code == op.BINUNICODE:
                size = from_bytes(read(4), "little")
                self._string_bytes += size
                if self._string_bytes > self._most_bytes:
                    self._check_size(self._string_bytes)
                self._stack.append(read(size).decode("utf-8", "surrogatepass"))
            elif code == op.BINGET:
                self._stack.append(memo[read(1)[0]])
            elif code == op.STOP:
                return
            else:
                actions[code](self)
        raise limits.exceeded(f"The pickle in {self.name} has over {self._most_steps:,} steps, the limit")

    def _check_size(self, size: int) -> None:
        limits.within(f"The pickle size of {self.name}", size, self._most_bytes)

    def _check_depth(self, value: Any) -> None:
        level = [value]
        seen: set[int] = set()
        for _ in range(limits.PICKLE_DEPTH + 1):
            nodes = {id(node): node for node in level if type(node) in _CONTAINERS and id(node) not in seen}
            if not nodes:
                return
            seen.update(nodes)
            level = [child for node in nodes.values() for child in _children(node) if child]
        raise self._too_deep()

    def _too_deep(self) -> InputError:
        return limits.exceeded(f"The pickle in {self.name} nests deeper than the limit of {limits.PICKLE_DEPTH} levels")

    def _bytes(self, width: int) -> bytes:
        """A string of bytes, after its length."""
        size = int.from_bytes(self._read(width), "little")
        self._string_bytes += size
        if self._string_bytes > self._most_bytes:
            self._check_size(self._string_bytes)
        return self._read(size)

    def _line(self) -> str:
        line = self._stream.readline(1024)
        self._string_bytes += len(line)
        if self._string_bytes > self._most_bytes:
            self._check_size(self._string_bytes)
        return line.decode()[:-1]

    def _mark(self) -> None:
        self._below_marks.append(self._stack)
        self._stack = []
        if len(self._below_marks) > limits.PICKLE_DEPTH:
            raise self._too_deep()

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _top(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        del self._stack[-count:]
        if len(items) != count:
            raise ValueError
        return items

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _remember(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _global(self, module: str, name: str, *args: Any) -> None:
        """Counted apart, as no other step takes so much time and memory."""
        self._globals += 1
        if self._globals > limits.PICKLE_GLOBALS:
            raise limits.exceeded(f"The pickle in {self.name} has over {limits.PICKLE_GLOBALS:,} globals, the limit")
        self._push(Record(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}", args))

    def _reduce(self, function: Any, args: Any, *_keywords: Any) -> None:
        if type(function) is not Record or type(args) is not tuple:
            raise TypeError
        self._push(self.call(function.name, args))

    def _build(self) -> None:
        state = self._stack.pop()
        if type(self._stack[-1]) is Record:  # A dict's state is only the `_metadata` of a state dict.
            self._stack[-1].state = state

    def _append(self, items: Iterable[Any]) -> None:
        target = self._stack[-1]
        (target.items if type(target) is Record else target).extend(items)

    def _assign(self, items: list[Any]) -> None:
        pairs = zip(map(_key, items[::2]), items[1::2], strict=True)
        if type(self._stack[-1]) is dict:
            self._stack[-1].update(pairs)
        else:
            self._append(pairs)


_CONTAINERS = frozenset({dict, list, tuple, Record})


def _children(node: Any) -> Iterable[Any]:
    if type(node) is Record:
        return node.args, node.state, node.items
    return (*node, *node.values()) if type(node) is dict else node


def _key(value: Any) -> Any:
    """Only what hashes in a bounded time stands for itself."""
    plain = type(value) is str or value is None or (isinstance(value, int) and abs(value) < 2**63)
    return value if plain else Record("key", (value,))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


_ACTIONS: dict[bytes, Callable[[Any], object]] = {
    op.PROTO: lambda u: u._read(1),
    op.FRAME: lambda u: u._read(8),
    op.MARK: Unpickler._mark,
    op.POP: lambda u: u._stack.pop(),
    op.POP_MARK: Unpickler._marked,
    op.NONE: lambda u: u._stack.append(None),
    op.NEWTRUE: lambda u: u._stack.append(True),
    op.NEWFALSE: lambda u: u._stack.append(False),
    op.BININT1: lambda u: u._stack.append(u._read(1)[0]),
    op.BININT2: lambda u: u._stack.append(int.from_bytes(u._read(2), "little")),
    op.BININT: lambda u: u._stack.append(int.from_bytes(u._read(4), "little", signed=True)),
    op.INT: lambda u: u._stack.append(int(u._line())),  # Python 2's spelling of 33 to 64 bits
    op.LONG1: lambda u: u._stack.append(int.from_bytes(u._bytes(1), "little", signed=True)),
    op.LONG4: lambda u: u._global("builtins", "int", u._bytes(4)),
    op.BINFLOAT: lambda u: u._stack.append(struct.unpack(">d", u._read(8))[0]),
    op.SHORT_BINUNICODE: lambda u: u._stack.append(_text(u._bytes(1))),
    op.BINUNICODE8: lambda u: u._stack.append(_text(u._bytes(8))),
    op.SHORT_BINSTRING: lambda u: u._stack.append(u._bytes(1).decode(errors="replace")),
    op.BINSTRING: lambda u: u._stack.append(u._bytes(4).decode(errors="replace")),
    op.SHORT_BINBYTES: lambda u: u._stack.append(u._bytes(1)),
    op.BINBYTES: lambda u: u._stack.append(u._bytes(4)),
    op.BINBYTES8: lambda u: u._stack.append(u._bytes(8)),
    op.BYTEARRAY8: lambda u: u._stack.append(u._bytes(8)),
    op.EMPTY_TUPLE: lambda u: u._stack.append(()),
    op.TUPLE1: lambda u: u._stack.append((u._stack.pop(),)),
    op.TUPLE2: lambda u: u._stack.append(tuple(u._top(2))),
    op.TUPLE3: lambda u: u._stack.append(tuple(u._top(3))),
    op.TUPLE: lambda u: u._push(tuple(u._marked())),
    op.EMPTY_LIST: lambda u: u._stack.append([]),
    op.APPEND: lambda u: u._append(u._top(1)),
    op.APPENDS: lambda u: u._append(u._marked()),
    op.EMPTY_SET: lambda u: u._stack.append([]),
    op.ADDITEMS: lambda u: u._append(u._marked()),
    op.FROZENSET: lambda u: u._push(u._marked()),
    op.EMPTY_DICT: lambda u: u._stack.append({}),
    op.SETITEM: lambda u: u._assign(u._top(2)),
    op.SETITEMS: lambda u: u._assign(u._marked()),
    op.MEMOIZE: lambda u: u._remember(len(u._memo)),
    op.BINPUT: lambda u: u._remember(u._read(1)[0]),
    op.LONG_BINGET: lambda u: u._stack.append(u._memo[int.from_bytes(u._read(4), "little")]),
    op.GLOBAL: lambda u: u._global(u._line(), u._line()),
    op.STACK_GLOBAL: lambda u: u._global(*map(str.strip, u._top(2))),
    op.REDUCE: lambda u: u._reduce(*u._top(2)),
    op.NEWOBJ: lambda u: u._reduce(*u._top(2)),
    op.NEWOBJ_EX: lambda u: u._reduce(*u._top(3)),
    op.BUILD: Unpickler._build,
    op.BINPERSID: lambda u: u._stack.append(u.persistent(u._stack.pop())),
}
