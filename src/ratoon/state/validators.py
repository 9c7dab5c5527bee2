"""A state_schema's own checks: those of one key, and those that see several.

Values were converted when they were written, and a validator need not accept its own result. So the class is not
asked to validate them again. Only the validators that could not run on one key alone are called.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Any

Values = dict[str, Any]


def _takes_info(validator: Any) -> bool:
    required = [each for each in signature(validator.func).parameters.values() if each.default is Parameter.empty]
    return len(required) > (2 if validator.info.mode == "wrap" else 1)


def _declared(cls: Any, kind: str) -> list[Any]:
    return list(getattr(getattr(cls, "__pydantic_decorators__", None), kind, {}).values())


def _of_field(cls: Any, key: str) -> list[Any]:
    return [each for each in _declared(cls, "field_validators") if {key, "*"} & {*each.info.fields}]


def key_validators(cls: Any, key: str) -> list[Any]:
    """As notes for `Annotated`. Those that take `info` may look at other keys, so they run with the whole."""
    if not (found := [each for each in _of_field(cls, key) if not _takes_info(each)]):
        return []
    from pydantic import AfterValidator, BeforeValidator, PlainValidator, WrapValidator

    kinds = {"after": AfterValidator, "before": BeforeValidator, "plain": PlainValidator, "wrap": WrapValidator}
    return [kinds[each.info.mode](each.func) for each in found]


def whole_validator(cls: Any, keys: list[str], config: Any) -> Callable[[Values], Values] | None:
    """None if the class has no check that sees several keys."""
    of_model = _declared(cls, "model_validators")
    of_keys = [(key, each) for key in keys for each in _of_field(cls, key) if _takes_info(each)]
    if not (of_model or of_keys or hasattr(cls, "__post_init__") or getattr(cls, "__pydantic_post_init__", None)):
        return None

    def run(validator: Any, value: Any, inner: Callable[[Any], Any], **known: Any) -> Any:
        info = SimpleNamespace(**{"context": None, "config": config, "mode": "python", "field_name": None} | known)
        extra = [info] if _takes_info(validator) else []
        if validator.info.mode == "wrap":
            return validator.func(value, inner, *extra)
        if validator.info.mode == "after":
            return validator.func(inner(value), *extra)
        return inner(validator.func(value, *extra))

    def build(values: Values) -> Any:
        for key, validator in of_keys:
            if key in values:
                earlier = {name: values[name] for name in keys[: keys.index(key)] if name in values}
                values[key] = run(validator, values[key], lambda value: value, data=earlier, field_name=key)
        return _instance(cls, values)

    validate: Callable[[Any], Any] = build
    for each in sorted(of_model, key=lambda each: each.info.mode != "before"):
        validate = partial(run, each, inner=validate, data=None)

    def whole(values: Values) -> Values:
        try:
            made = validate(dict(values))
        except (AttributeError, KeyError) as error:
            wanted = error.args[0] if isinstance(error, KeyError) else error.name or str(error).split("'")[-2:][0]
            if wanted in keys and wanted not in values:
                return values  # A rule about a key that is not set yet has nothing to say.
            raise
        return {key: getattr(made, key, value) for key, value in values.items()}

    return whole


def _instance(cls: Any, values: Values) -> Any:
    if not dataclasses.is_dataclass(cls):
        return cls.model_construct(**values)
    made = object.__new__(cls)  # type: ignore[arg-type]
    for key, value in values.items():
        object.__setattr__(made, key, value)
    if (post_init := getattr(made, "__post_init__", None)) and not signature(post_init).parameters:
        post_init()
    return made
