"""The mask of one request's answer: for the values that a JSON schema forces, and the JSON that the model writes."""

from contextlib import suppress
from typing import Any

from splitfl.core.errors import InputError
from splitfl.privacy.masking import LEFT
from splitfl.privacy.masking.detectors import Document
from splitfl.privacy.masking.masker import Masker, is_whole_number

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMES = ("properties", "patternProperties", "required")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class RequestMask:
    def __init__(self, masker: Masker) -> None:
        # The prompt is masked as this document, so what its context shows to be an identifier is one in a schema too.
        self.masker, self.document = masker, Document()

    def masked(self, value: Any, label: str = "value") -> Any:
        return next(iter(self.masker.mask_json({label: value}, self.document).values()))

    def schema(self, schema: Any, label: str = "value") -> Any:
        """What a schema makes the model write goes through the backbone, as a prompt does.

        Listed values get their stand-ins. An identifier in any other place that could force it is refused.
        """
        if isinstance(schema, list):
            return [self.schema(one, label) for one in schema]
        if not isinstance(schema, dict):
            return schema
        found = dict(schema)
        for key, value in schema.items():
            if key == "const":
                found[key] = self.masked(value, label)
            elif key == "enum" and isinstance(value, list):
                found[key] = [self.masked(one, label) for one in value]
            elif key in _SCHEMAS:
                found[key] = self.schema(value, label)
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                found[key] = {name: self.schema(one, name) for name, one in value.items()}
            elif key == "$ref" and not _is_to_a_schema(str(value)):
                raise InputError("under privacy.mask, a schema's $ref must point into its $defs; move its target there")
            names = value if key in _NAMES and isinstance(value, dict | list) else ()
            if any(self.masked(one) != one for one in _forced(key, value)) or any(map(self._is_private, names)):
                raise InputError(f"a schema's {key} holds an identifier that privacy.mask hides; list it in an enum")
        return found

    def restored(self, value: Any) -> Any:
        """JSON, value by value, since a real one may need escapes that its stand-in does not."""
        if isinstance(value, dict):
            return {self.masker.restore(key): self.restored(one) for key, one in value.items()}
        if isinstance(value, list):
            return list(map(self.restored, value))
        if is_whole_number(value):
            with suppress(ValueError, OverflowError):
                return type(value)(self.masker.restore(f"{int(value)}"))
        return self.masker.restore(value) if isinstance(value, str) else value

    def _is_private(self, name: object) -> bool:
        """Of a property. A name that only has the form of a password is no reason to refuse a schema."""
        self.document.previous = ""
        found = self.masker.detector.find(str(name).replace("\\", ""), self.document)
        return any(one.kind not in (LEFT, "password") for one in found)


def _is_to_a_schema(reference: str) -> bool:
    """Whether it points to a place that is masked."""
    root, *path = reference.split("/")
    while path and path[0] in (*_SCHEMAS_BY_NAME, *_SCHEMAS):
        takes_two = path[0] in _SCHEMAS_BY_NAME or "".join(path[1:2]).isdigit()
        path = path[2:] if takes_two else path[1:]
    return root == "#" and not path


def _forced(key: str, value: Any) -> list[Any]:
    """The texts and numbers that a keyword may make the model write, other than listed values and names."""
    if key in _BOUNDS:
        # The limits of the integer types are common in generated schemas, and may look like a card's number.
        is_a_types_limit = type(value) is int and any(abs(abs(value) - 2**bits) <= 1 for bits in (31, 32, 53, 63, 64))
        return [] if is_a_types_limit else [value]
    return [str(value).replace("\\", "").strip("^$")] if key == "pattern" else []
