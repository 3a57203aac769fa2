"""Modules, functions and control flow, so that generators read like the loops they emit."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Self

from ann_accel.backends.cpu.target import Target
from ann_accel.backends.cpu.values import INT, POINTER, VOID, Index, Operand, Pointer, Type, Value

# Each part of a module costs LLVM about a millisecond to set up, so small functions share one.
PART_CHARACTERS = 16_000


class Module:
    """The functions that have been emitted, and the shared routines that they call."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}  # of every function that is called by name
        self.routines: dict[str, Callable[[Module], None]] = {}  # what emits each

    def __str__(self) -> str:
        return self._text(self.definitions)

    def routine(self, write: Callable[..., None], *arguments: Hashable) -> str:
        """Return the name of a function that is compiled once, for all modules that call it.

        `write(module, name, *arguments)` emits it, and may not call other routines.
        """
        name = re.sub(r"[^\w-]+", ".", f"{write.__module__}.{write.__name__}{arguments}")
        self.routines[name] = lambda module: write(module, name, *arguments)
        return name

    def parts(self) -> list[str]:
        """Return the IR in parts that can be compiled separately, and then linked."""
        parts: list[dict[str, str]] = []
        for name, text in self.definitions.items():
            if not parts or sum(map(len, parts[-1].values())) + len(text) > PART_CHARACTERS:
                parts.append({})
            parts[-1][name] = text
        return [self._text(part) for part in parts]

    def _text(self, definitions: dict[str, str]) -> str:
        others = [text for name, text in self.declarations.items() if name not in definitions]
        return "\n".join([*definitions.values(), *others])


class Function:
    """A function that is being emitted. It returns nothing."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type]) -> None:
        self.module = module
        self.flags = "contract"  # of floating-point operations
        self.arguments = [Value(self, type_, f"%a{i}") for i, type_ in enumerate(parameters)]
        self._name = name
        self._numbers = count()
        self._block = "entry"
        self._variables: list[str] = []
        self._lines: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        head = f"define void @{self._name}({', '.join(map(str, self.arguments))}) nounwind {{"
        lines = [head, "entry:", *self._variables, *self._lines, "ret void", "}"]
        self.module.definitions[self._name] = "\n".join(lines)

    def instruction(self, type_: Type, text: str) -> Value:
        result = Value(self, type_, f"%v{next(self._numbers)}")
        self._lines.append(text if type_ == VOID else f"{result.text} = {text}")
        return result

    def value(self, value: Operand | Sequence[float], type_: Type = INT) -> Value:
        if isinstance(value, Value):
            return value
        return Value(self, type_, type_.literal(value), value)

    def variable(self, initial: Value) -> Pointer:
        address = Value(self, POINTER, f"%v{next(self._numbers)}")
        self._variables.append(f"{address.text} = alloca {initial.type}")
        variable = Pointer(address, initial.type)
        variable.store(initial)
        return variable

    def call(self, callee: str | Value, args: Sequence[Any], returns: Type = VOID) -> Value:
        """Call a function by its name, or by an address that is known at run time."""
        values = [self.value(getattr(arg, "address", arg)) for arg in args]
        if not isinstance(callee, str):
            function = callee.cast("inttoptr", POINTER).text
        else:
            function = f"@{callee}"
            if callee not in self.module.declarations:
                types = ", ".join(str(value.type) for value in values)
                self.module.declarations[callee] = f"declare {returns} {function}({types}) nounwind"
        listed = ", ".join(map(str, values))
        return self.instruction(returns, f"call {returns} {function}({listed})")

    def _labels(self, how_many: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(how_many)]

    def _end_block(self, ending: str, following: str) -> None:
        self._lines += ending, f"{following}:"
        self._block = following

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._labels(2)
        self._end_block(f"br {condition}, label %{body}, label %{after}", body)
        yield
        self._end_block(f"br label %{after}", after)

    def return_if(self, condition: Value) -> None:
        leave, stay = self._labels(2)
        self._end_block(f"br {condition}, label %{leave}, label %{stay}", leave)
        self._end_block("ret void", stay)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit `while condition()`."""
        test, body, after = self._labels(3)
        self._end_block(f"br label %{test}", test)
        self._end_block(f"br {condition()}, label %{body}, label %{after}", body)
        yield
        self._end_block(f"br label %{test}", after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Any]:
        """Emit `for index in range(start, stop, step)`. A single pass needs no loop."""
        first, end, stride = map(self.value, (start, stop, step))
        bounds = first.number, end.number, stride.number
        if None not in bounds and len(range(*bounds)) == 1:
            yield first.number
            return
        before = self._block
        body, after = self._labels(2)
        if None not in bounds[:2] and first.number < end.number:
            self._end_block(f"br label %{body}", body)
        else:
            self._end_block(f"br {first < end}, label %{body}, label %{after}", body)
        line = len(self._lines)
        index = self.instruction(INT, f"phi i64 [{first.text}, %{before}]")
        yield index
        following = index + stride
        self._lines[line] += f", [{following.text}, %{self._block}]"
        self._end_block(f"br {following < end}, label %{body}, label %{after}", after)
