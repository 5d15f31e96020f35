"""Turns a JSON schema into a regular expression, with outlines-core.

outlines-core ignores the keywords that it does not know, and cuts recursion short, so its pattern
may allow a value that the schema forbids. Such a schema is refused here first.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxdecode.automata.grammar import outlines
from jaxdecode.core.checks import Checks

# The keywords that decide a value's form, in the order that outlines-core looks for them, each with
# the others that then hold too.
_FORMS = {
    "properties": {"required", "additionalProperties"},
    "anyOf": set(),
    "oneOf": set(),
    "prefixItems": {"items", "minItems", "maxItems"},
    "enum": set(),
    "const": set(),
    "$ref": set(),
    "minLength": {"maxLength"},
    "maxLength": set(),
    "pattern": set(),
    "format": set(),
    "items": {"minItems", "maxItems"},
    "additionalProperties": set(),
    "type": set[str](),
}
# Any other keyword, such as `title`, only describes.
_CONSTRAINING = {
    *_FORMS,
    *("required", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("allOf", "not", "if", "$dynamicRef"),
} - {"type"}
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # In a schema they cover no other script.
_UNESCAPED = r'[^"\\\x00-\x1F]'  # What a JSON string may hold as it is.
# A part of a pattern that may match one character: an escape, a class, a dot or a quote.
_ATOM = re.compile(r"""\\(?:[pPxu]\{.*?\}|x..|u....|p.|.)|\[(?:\\.|[^]])*\]|[."\x00-\x1F]""")
# outlines-core's own patterns for these can spoil the JSON. They cover the usual forms.
_HOST = r"[a-z0-9]+(-[a-z0-9]+)*(\.[a-z0-9]+(-[a-z0-9]+)*)*\.[a-z]{2,}"
_FORMATS = {
    "time": r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?Z?",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(:\d+)?(/[\w.~/?=+-]*)?",
}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}
# The JSON type of each keyword's own value, and then that of the values that a form describes.
_TAKES = {
    "properties": "object",
    **dict.fromkeys(("required", "anyOf", "oneOf", "prefixItems", "enum"), "array"),
    **dict.fromkeys(("$ref", "pattern", "format"), "string"),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), "integer"),
}
_DESCRIBES = {
    **dict.fromkeys(("properties", "additionalProperties"), "object"),
    **dict.fromkeys(("prefixItems", "items"), "array"),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), "string"),
}


def pattern_of(check: Checks, schema: Mapping[str, Any] | str) -> str:
    try:
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (TypeError, ValueError) as error:
        need = "a dict or its JSON text, such as pydantic's Model.model_json_schema()"
        raise check.error("schema", f"{schema!r:.40} ({error})", need) from None
    plain = _Place(check, root, "schema").plain(root)
    try:
        pattern = outlines().json_schema.build_regex_from_schema(json.dumps(plain))
    except ValueError as error:
        raise check.error(
            "schema", str(error).splitlines()[0], "one that outlines-core reads"
        ) from None
    return re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), pattern)


class _Place(NamedTuple):
    """A part of the schema `root`, reached through the references in `followed`."""

    check: Checks
    root: Any
    path: str
    followed: tuple[str, ...] = ()

    def plain(self, schema: Any) -> dict[str, Any]:
        """`schema` with its references written out, if outlines-core holds values to all of it."""
        form = self._form(schema)
        value, types = schema[form], self._types(schema, form)
        if form == "format" and value in _FORMATS:
            return {"type": schema.get("type", "string"), "pattern": f"(?:{_FORMATS[value]})"}
        if form in ("enum", "const"):
            listed = value if form == "enum" else [value]
            if not (listed := [x for x in listed if any(_is_a(x, name) for name in types)]):
                raise self._refusal(f"no value of its type in {form}")
            return {"enum": listed}
        if form == "$ref":
            return self._referred(value)
        if form == "properties":
            if missing := set(schema.get("required", ())) - set(value):
                raise self._refusal(f"{min(missing)!r} required but not among its properties")
            value = {_escaped(name): self._part(name, part) for name, part in value.items()}
            return {form: value, "required": list(map(_escaped, schema.get("required", ())))}
        if form == "oneOf" and "discriminator" not in schema:
            raise self._refusal("oneOf, whose branches may overlap (use anyOf)")
        if form == "prefixItems" and not (
            schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value))
        ):
            raise self._refusal("prefixItems of a length outside minItems to maxItems")
        if form in ("anyOf", "oneOf", "prefixItems"):
            value = [self._part(str(index), part) for index, part in enumerate(value)]
        elif form in ("items", "additionalProperties"):
            value = self._part(form, value)
        elif form == "pattern":
            value = self._between_quotes(value)
        return {key: schema[key] for key in {"type", *_FORMS[form]} & set(schema)} | {form: value}

    def _form(self, schema: Any) -> str:
        form = next((key for key in _FORMS if isinstance(schema, dict) and key in schema), None)
        if form is None or (form == "type" and re.search("object|array", str(schema[form]))):
            raise self._refusal("a value that may nest without limit (give its type and parts)")
        if ignored := _CONSTRAINING & set(schema) - {form, *_FORMS[form]}:
            beside = f" beside {form}" if ignored & set(_FORMS) else ""
            raise self._refusal(
                f"{min(ignored)}{beside} (remove it, or list the values in an enum)"
            )
        for key in _TAKES.keys() & schema.keys():
            if not _is_a(schema[key], _TAKES[key]):
                raise self._refusal(f"{key} of {schema[key]!r:.40}, which is no JSON {_TAKES[key]}")
        return form

    def _types(self, schema: dict[str, Any], form: str) -> list[str]:
        types = schema.get("type", list(_JSON_TYPES))
        types = types if isinstance(types, list) else [types]
        if not all(isinstance(name, str) and name in _JSON_TYPES for name in types):
            raise self._refusal(f"the unknown type {schema['type']!r:.40}")
        is_ignored = form in ("anyOf", "oneOf", "$ref") and "type" in schema
        if is_ignored or (form in _DESCRIBES and _DESCRIBES[form] not in types):
            raise self._refusal(f"the type {schema['type']} beside {form} (remove one)")
        return types

    def _between_quotes(self, pattern: str) -> str:
        """outlines-core would let it match a quote or a newline, and so spoil the JSON."""

        def unescaped(atom: re.Match[str]) -> str:
            return _UNESCAPED if atom[0] == "." else f"[{atom[0]}&&{_UNESCAPED}]"

        bare = _ATOM.sub(lambda atom: "." * len(atom[0]), pattern)  # With only true anchors left.
        ends = r"^\^|\$$" if "(" in bare else r"(?<![^|])\^|\$(?![^|])"
        anchors = {anchor.start() for anchor in re.finditer(ends, bare)}
        if len(anchors) < bare.count("^") + bare.count("$"):
            raise self._refusal("^ or $ inside its pattern (keep them at the ends)")
        pattern = _ATOM.sub(
            unescaped, "".join(c for i, c in enumerate(pattern) if i not in anchors)
        )
        return f"(?:{pattern})"

    def _referred(self, reference: str) -> dict[str, Any]:
        if reference in self.followed:
            raise self._refusal(f"a reference to {reference} inside itself")
        try:
            target = self.root
            for key in reference.removeprefix("#").split("/")[reference.startswith("#") :]:
                target = target[key.replace("~1", "/").replace("~0", "~")]
        except (KeyError, TypeError):
            raise self._refusal(f"a reference to {reference}, which it does not define") from None
        return self._replace(followed=(*self.followed, reference)).plain(target)

    def _part(self, name: str, schema: Any) -> dict[str, Any]:
        return self._replace(path=f"{self.path}[{name!r}]").plain(schema)

    def _refusal(self, got: str) -> ValueError:
        return self.check.error(self.path, got, "a schema that an automaton can enforce")


def _escaped(name: str) -> str:
    """As JSON writes it, which outlines-core does for a value but not for a property's name."""
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _is_a(value: Any, json_type: str) -> bool:
    return type(value) in _JSON_TYPES[json_type]
