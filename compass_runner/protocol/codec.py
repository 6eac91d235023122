"""Converts messages to and from plain JSON values, strictly.

Left alone, cattrs turns `None` into "None", "no" into `True` and "abc" into a list. Every hook
here checks the exact type first.
"""

import enum
import json
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, NoReturn, TypeVar, Union, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn

from .errors import Code, CompassError
from .fields import Range
from .limits import MAX_JSON_COLLECTIONS, MiB

T = TypeVar("T")
Hook = Callable[[Any, Any], Any]

_converter = cattrs.Converter(omit_if_default=True)
_JSON_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
    NoneType: "null",
}


def _not_a(kind: type, value: object) -> ValueError:
    return ValueError(f"expected {_JSON_NAMES[kind]}, got {_JSON_NAMES.get(type(value))}")


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise _not_a(kind, value)
    return value


def _string(value: Any, _: object = None) -> Any:
    if type(value) is not str:
        raise _not_a(str, value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("expected valid Unicode, got a lone surrogate") from None
    return value


def _number(value: Any, _: object) -> float:
    if type(value) not in (int, float) or not abs(value) < 2**53:
        raise ValueError("expected a finite number")
    return float(value)


def _constrained(kind: Any) -> Hook:
    rule = get_args(kind)[1]

    def text(value: Any, _: object) -> Any:
        if not rule.allows(_string(value)):
            raise ValueError(f"expected {rule.expected}")
        return value

    def integer(value: Any, _: object) -> Any:
        if type(value) is not int:
            raise _not_a(int, value)
        if not rule.low <= value <= rule.high:
            raise ValueError(f"expected an integer from {rule.low} to {rule.high}")
        return value

    return integer if isinstance(rule, Range) else text


def _choice(value: Any, kind: type[enum.StrEnum]) -> Any:
    try:
        return kind(_string(value))
    except ValueError:
        raise ValueError(f"expected one of {', '.join(kind)}") from None


def _union(kind: Any) -> Hook:
    nullable = NoneType in get_args(kind)
    *others, (last, last_hook) = [
        (arm, _converter.get_structure_hook(arm)) for arm in get_args(kind) if arm is not NoneType
    ]

    def hook(value: Any, _: object) -> Any:
        if value is None and nullable:
            return None
        for arm, arm_hook in others:
            try:
                return arm_hook(value, arm)
            except ValueError:
                continue
        return last_hook(value, last)

    return hook


def _array(kind: Any) -> Hook:
    item = get_args(kind)[0]
    item_hook = _converter.get_structure_hook(item)

    def hook(value: Any, _: object) -> Any:
        _exactly(value, list)
        # Stopping at the first bad item keeps the cost of refusing a huge array small.
        items = []
        try:
            for each in value:
                items.append(item_hook(each, item))
        except (ValueError, cattrs.BaseValidationError) as error:
            raise ValueError(_explain(error, f"item {len(items)}")) from None
        return tuple(items)

    return hook


def _mapping(kind: Any) -> Hook:
    key, item = get_args(kind)
    key_hook, item_hook = _converter.get_structure_hook(key), _converter.get_structure_hook(item)

    def hook(value: Any, _: object) -> Any:
        _exactly(value, dict)
        return {key_hook(name, key): item_hook(each, item) for name, each in value.items()}

    return hook


def _message(kind: type) -> Hook:
    build: Hook = make_dict_structure_fn(kind, _converter)

    def hook(value: Any, _: object) -> Any:
        if type(value) is not dict:
            raise _not_a(dict, value)
        return build(value, kind)

    return hook


def _generic(*origins: object) -> Callable[[object], bool]:
    return lambda kind: get_origin(kind) in origins


_converter.register_structure_hook(str, _string)
_converter.register_structure_hook(int, _exactly)
_converter.register_structure_hook(bool, _exactly)
_converter.register_structure_hook(float, _number)
_converter.register_structure_hook(enum.StrEnum, _choice)
_converter.register_structure_hook_factory(attrs.has, _message)
_converter.register_structure_hook_factory(_generic(tuple), _array)
_converter.register_structure_hook_factory(_generic(dict), _mapping)
_converter.register_structure_hook_factory(_generic(Union, UnionType), _union)
_converter.register_structure_hook_factory(_generic(Annotated), _constrained)


def _explain(error: Exception, path: str) -> str:
    def reason(error: BaseException, _: object) -> str:
        return "this field is required" if isinstance(error, KeyError) else str(error)

    problem, _, where = cattrs.transform_error(error, path, reason)[0].rpartition(" @ ")
    return f"{where}: {problem}"


def structure(value: object, kind: type[T], path: str) -> T:
    """Build a message from JSON data, or raise `INVALID_ARGUMENT` naming the field under `path`."""
    try:
        return _converter.structure(value, kind)
    # cattrs raises exception groups, which an `except*` further up would take apart.
    except (ValueError, cattrs.BaseValidationError) as error:
        raise CompassError(Code.INVALID_ARGUMENT, _explain(error, path)) from None


def unstructure(message: object) -> Any:
    """Return a message as JSON data. Fields at their default are left out."""
    return _converter.unstructure(message)


_sorting = cattrs.Converter()
_sorting.register_unstructure_hook_func(_generic(dict), lambda mapping: sorted(mapping.items()))


def canonical(message: object) -> str:
    """Return a text that is the same for equal messages of one class.

    It is not JSON, because that would be slower to make.
    """
    return repr(_sorting.unstructure(message))


def _no_constants(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_decoder = json.JSONDecoder(parse_constant=_no_constants)
dumps = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def _has_too_many_collections(text: str) -> bool:
    """Return whether too many brackets are outside strings. Slicing lets it stop early."""
    if len(text) <= MAX_JSON_COLLECTIONS or _brackets(text) <= MAX_JSON_COLLECTIONS:
        return False
    # Once the escapes are gone, every quote begins or ends a string.
    plain = text.replace("\\\\", "").replace('\\"', "")
    found = quotes = 0
    for start in range(0, len(plain), MiB):
        pieces = plain[start : start + MiB].split('"')
        found += _brackets("".join(pieces[quotes % 2 :: 2]))
        if found > MAX_JSON_COLLECTIONS:
            return True
        quotes += len(pieces) - 1
    return False


def loads(text: str) -> Any:
    """Parse JSON. Every way in which that can fail is a `ValueError`."""
    if _has_too_many_collections(text):
        raise ValueError(f"the JSON holds over {MAX_JSON_COLLECTIONS} arrays and objects")
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
