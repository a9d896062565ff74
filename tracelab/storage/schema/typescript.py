"""Writes the explorer's valibot schemas and TypeScript types.

After a change to `view`, `watch` or `protocol`, run this from the repository's root:

    python -m tracelab.storage.schema.typescript > labextension/src/document/schema.ts
"""

from __future__ import annotations

import json
from typing import Any, get_args

import msgspec
from msgspec import inspect

from tracelab.storage.schema import protocol, view, watch
from tracelab.storage.schema.common import VERSION, Real

_ROOTS = (
    view.TraceDocument,
    watch.WatchDocument,
    protocol.Question,
    protocol.Answer,
)
_PREAMBLE = f"""\
// Generated from tracelab/storage/schema/ by typescript.py there. Edit those files, not this one.
import * as v from "valibot";

export const FORMAT_VERSION = {VERSION};

const whole = v.pipe(v.number(), v.integer());
const count = v.pipe(whole, v.minValue(0));
const SPECIAL = {{ nan: NaN, inf: Infinity, "-inf": -Infinity }};
const special = v.pipe(v.picklist(["nan", "inf", "-inf"]), v.transform((name) => SPECIAL[name]));
const real = v.union([v.number(), special]);
"""
_REAL = inspect.type_info(Real)
_ATOMS = {
    inspect.BoolType: "v.boolean()",
    inspect.StrType: "v.string()",
    inspect.FloatType: "v.number()",
    inspect.AnyType: "v.unknown()",
}


def generate() -> str:
    schemas = _Definitions()
    for root in (*_ROOTS, *protocol.REPLIES.values()):
        schemas.schema_of(inspect.type_info(root))
    requests = " | ".join(request.__name__ for request in get_args(protocol.Request))
    replies = "".join(
        f"  {json.dumps(request.__struct_config__.tag)}: {reply.__name__},\n"
        for request, reply in protocol.REPLIES.items()
    )
    ending = f"export type Request = {requests};\n\nexport const REPLIES = {{\n{replies}}};\n"
    return "\n".join([_PREAMBLE, *schemas.definitions.values(), ending])


class _Definitions:
    """Collects a definition for each Struct that it meets, after those that it refers to."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def schema_of(self, kind: inspect.Type) -> str:
        match kind:
            case inspect.StructType():
                return self._define(kind)
            case inspect.UnionType(types=choices):
                return self._union(choices)
            case inspect.IntType(ge=lowest):
                return "count" if lowest == 0 else "whole"
            case inspect.LiteralType(values=[only]):
                return f"v.literal({json.dumps(only)})"
            case inspect.LiteralType(values=values):
                return f"v.picklist({json.dumps(values)})"
            case inspect.ListType(item_type=item) | inspect.VarTupleType(item_type=item):
                return f"v.array({self.schema_of(item)})"
            case inspect.DictType(value_type=item):
                return f"v.record(v.string(), {self.schema_of(item)})"
            case inspect.CustomType(cls=cls) if cls is object:
                return "v.unknown()"
        return _ATOMS[type(kind)]

    def _union(self, choices: tuple[inspect.Type, ...]) -> str:
        present = tuple(each for each in choices if not isinstance(each, inspect.NoneType))
        if inspect.UnionType(present) == _REAL:
            schema = "real"
        elif len(present) == 1:
            schema = self.schema_of(present[0])
        else:
            schema = f"v.union([{', '.join(map(self.schema_of, present))}])"
        return schema if present == choices else f"v.nullable({schema})"

    def _define(self, struct: inspect.StructType) -> str:
        name = struct.cls.__name__
        if name in self.definitions:
            return name
        fields = {field.name: self._field(field) for field in struct.fields}
        if struct.tag:
            fields = {str(struct.tag_field): f"v.literal({json.dumps(struct.tag)})", **fields}
        if struct.array_like:
            named = ", ".join(f"{key}: row[{place}]" for place, key in enumerate(fields))
            schema = (
                f"v.pipe(\n  v.tuple([{', '.join(fields.values())}]),\n"
                f"  v.transform((row) => ({{ {named} }})),\n)"
            )
        else:
            lines = "".join(f"  {key}: {each},\n" for key, each in fields.items())
            schema = f"v.object({{\n{lines}}})"
        summary = (struct.cls.__doc__ or "").partition("\n")[0]
        self.definitions[name] = (
            f"/** {summary} */\n" * bool(summary)
            + f"export const {name} = {schema};\n"
            + f"export type {name} = v.InferOutput<typeof {name}>;\n"
        )
        return name

    def _field(self, field: inspect.Field) -> str:
        schema = self.schema_of(field.type)
        if field.required:
            return schema
        factory: Any = field.default_factory
        default = json.dumps(field.default if factory is msgspec.NODEFAULT else factory())
        return f"v.optional({schema}, {default})"


if __name__ == "__main__":
    print(generate(), end="")
