"""JSON Schema's keywords that depend on patterns, with the patterns read as ECMA-262 asks.

The library reads them as Python does, where `$` matches before a final newline and `\\d` matches any
script's digits. This runs inside the JSON Schema builtin's sandbox too, so it imports nothing of Pinfold's.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import regress
from jsonschema import FormatChecker, ValidationError, validators

Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError]]

#: regress overflows its stack at a few times this many alternatives, so Python's `re` takes larger patterns.
_MAX_ALTERNATIVES = 20_000
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def _by_number(escape: re.Match[str]) -> str:
    return escape[0] if escape[1].isalnum() else f"\\u{{{ord(escape[1]):x}}}"


@lru_cache(maxsize=256)
def _compile(pattern: str) -> Callable[[str], object]:
    if pattern.count("|") > _MAX_ALTERNATIVES:
        return re.compile(pattern).search
    with suppress(regress.RegressError, UnicodeError):
        # Unicode mode refuses needless escapes such as `\-`, which mean the same in every dialect.
        return partial(_find, regress.Regex(_ESCAPE.sub(_by_number, pattern), "u"))
    with suppress(re.error):
        # Stored schemas may have `(?P<name>`, `(?i)` or `\Z`.
        return re.compile(pattern).search
    return partial(_find, regress.Regex(pattern))


def _find(regex: regress.Regex, text: str) -> object:
    # JSON can hold half of a surrogate pair, and Rust's strings cannot.
    return regex.find(_SURROGATE.sub("\ufffd", text))


def _matches(pattern: str, text: str) -> bool:
    return _compile(pattern)(text) is not None


def _is_pattern(value: object) -> bool:
    return not isinstance(value, str) or _compile(value) is not None


def _names(keys: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(keys)))


def _pattern(validator: Any, pattern: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, rules: Any, instance: Any, _: Any) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        for pattern, rule in rules.items():
            for key in filter(partial(_matches, pattern), instance):
                yield from validator.descend(instance[key], rule, path=key, schema_path=pattern)


def _others(
    validator: Any, rule: Any, instance: Any, keys: list[str], noun: str
) -> Iterator[ValidationError]:
    if rule is not False:
        for key in keys:
            yield from validator.descend(instance[key], rule, path=key)
    elif keys:
        verb = "was" if len(keys) == 1 else "were"
        yield ValidationError(f"{noun} properties are not allowed ({_names(keys)} {verb} unexpected)")


def _additional_properties(
    validator: Any, rule: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        keys = [key for key in instance if key not in named and not any(_matches(p, key) for p in patterns)]
        if rule is False and keys and patterns:
            verb = "does" if len(keys) == 1 else "do"
            yield ValidationError(f"{_names(keys)} {verb} not match any of the regexes: {_names(patterns)}")
        else:
            yield from _others(validator, rule, instance, keys, "Additional")


class _Survey(dict[str, Any]):
    """An object whose validation only finds out which of its keys are evaluated.

    That way the library follows the references, for which it has no public call.
    """

    def __init__(self, instance: dict[str, Any]) -> None:
        super().__init__(instance)
        self.instance = instance
        self.evaluated: set[str] = set()

    def visit(self, validator: Any, schema: Any) -> None:
        for _ in validator.descend(self, schema):
            pass

    def note(self, keyword: str, validator: Any, value: Any, schema: Any) -> None:
        def holds(rule: Any) -> bool:
            return next(validator.descend(self.instance, rule), None) is None

        match keyword:
            case "properties":
                self.evaluated.update(value)
            case "patternProperties":
                self.evaluated.update(key for key in self if any(_matches(each, key) for each in value))
            case "additionalProperties" | "unevaluatedProperties":
                self.evaluated.update(self)
            case "anyOf" | "oneOf":
                for rule in filter(holds, value):
                    self.visit(validator, rule)
            case "if":
                for branch in ("if", "then") if holds(value) else ("else",):
                    self.visit(validator, schema.get(branch, True))


#: These apply all their schemas to the object itself, so a survey passes through them.
_IN_PLACE = ("$ref", "$dynamicRef", "$recursiveRef", "allOf", "dependentSchemas")


def _surveyed(keyword: str, usual: Keyword) -> Keyword:
    def apply(validator: Any, value: Any, instance: Any, schema: Any) -> Iterable[ValidationError]:
        if not isinstance(instance, _Survey):
            return usual(validator, value, instance, schema)
        instance.note(keyword, validator, value, schema)
        return ()

    return usual if keyword in _IN_PLACE else apply


def _unevaluated_properties(
    validator: Any, rule: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        survey = _Survey(instance)
        # The validator is within this `$id` already.
        survey.visit(
            validator, {key: schema[key] for key in schema.keys() - {"$id", "unevaluatedProperties"}}
        )
        keys = [key for key in instance if key not in survey.evaluated]
        yield from _others(validator, rule, instance, keys, "Unevaluated")


def with_ecma_patterns(draft: Any) -> Any:
    """Return the draft's validator with ECMA-262 patterns.

    It is also used wherever a nested `$schema` names the draft.
    """
    own: dict[str, Keyword] = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
    }
    keywords = {name: _surveyed(name, own.get(name, usual)) for name, usual in draft.VALIDATORS.items()}
    formats = FormatChecker(())
    formats.checkers = dict(draft.FORMAT_CHECKER.checkers)
    formats.checks("regex", raises=(regress.RegressError, re.error, UnicodeError))(_is_pattern)
    return validators.extend(draft, keywords, version=f"ecma {draft.__name__}", format_checker=formats)  # type: ignore[no-untyped-call]
