"""The environment that transformers renders templates in, with bounds on what a template can make."""

import json
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError, safe_range
from jinja2.utils import Namespace

from aios_ray.errors import AiosError

MAX_OUTPUT_CHARACTERS = 100_000_000
MAX_STEPS = 10_000_000
"""The most steps for one render. A step is a call, or a number that `range` gives."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_FIELD_WIDTH = re.compile(r"(?:%[-+ #0.]*|:[^{}\d]{0,4})(\d+)")
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent")


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    _check_size(indent if isinstance(indent, int) else 0)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def bounded_text(chunks: Iterable[str]) -> str:
    kept, size = [], 0
    for chunk in chunks:
        kept.append(chunk)
        size += len(chunk)
        if size > MAX_OUTPUT_CHARACTERS:
            _stop_runaway()
    return "".join(kept)


def _stop_runaway() -> NoReturn:
    raise AiosError(
        f"The chat template writes over {MAX_OUTPUT_CHARACTERS:,} characters, or counts over "
        f"{MAX_STEPS:,} steps, for one sample. Correct it, or set another tokenizer.chat_template."
    )


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT_CHARACTERS:
        _stop_runaway()


def _check_growth(name: str, value: Any, arguments: list[Any]) -> None:
    """Stop a filter or string method before it runs, if it would make too long a text of a short one."""
    if not isinstance(value, str):
        return
    if name in _PADDING:
        _check_size(max((argument for argument in arguments if isinstance(argument, int)), default=0))
    elif name == "replace" and len(arguments) == 2:
        _check_size(value.count(str(arguments[0])) * len(str(arguments[1])))
    elif name == "format":
        _check_size(max(map(int, _FIELD_WIDTH.findall(value)), default=0))


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def bounded(*arguments: Any, **named: Any) -> Any:
        value, *rest = arguments[hasattr(function, "jinja_pass_arg") :]
        _check_growth(name, value, [*rest, *named.values()])
        return function(*arguments, **named)

    return bounded


class _BoundedNamespace(Namespace):
    """A Jinja namespace that bounds its values: it is the only place where a loop can keep one growing."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        if isinstance(value, str | list):
            _check_size(len(value))
        super().__setitem__(name, value)


def _namespace(*sources: Any, **values: Any) -> Namespace:
    namespace = _BoundedNamespace()
    for name, value in dict(*sources, **values).items():
        namespace[name] = value
    return namespace


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja2's immutable sandbox, which also stops a template that writes or loops without end."""

    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(bounded_text)  # It joins the text of macros and blocks.

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.steps = 0
        self.filters["tojson"] = to_json
        for name in ("center", "indent", "replace", "format"):
            self.filters[name] = _bounded_filter(name, self.filters[name])
        self.globals.update(range=self._range, namespace=_namespace)

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            _stop_runaway()

    def _range(self, *arguments: int) -> range:
        numbers = safe_range(*arguments)
        self._count(len(numbers))
        return numbers

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Try a dict's keys first: templates mostly read `message.role`, which Jinja2 tries last."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        self._count(1)
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(text := getattr(method, "__self__", None), str):
            _check_growth(method.__name__, text, list(arguments))
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_growth("format", left, [])
        elif operator == "**":
            _check_size(abs(right) * 1000)
        else:
            sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
            _check_size(0 if sizes == [left, right] else sizes[0] * sizes[1])
        return super().call_binop(context, operator, left, right)
