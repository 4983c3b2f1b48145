"""Writes the manual's table of operators. Run this module to print it."""

import onnx

from tunebook._compiler.frontend.onnx.importer import has_expansion
from tunebook._compiler.frontend.onnx.node import CONVERTERS, MICROSOFT, ML, STANDARD


def table() -> str:
    schemas = [s for s in onnx.defs.get_all_schemas() if s.domain == STANDARD]
    converted = {name for domain, name in CONVERTERS if domain == STANDARD}
    expanded = {schema.name for schema in schemas if has_expansion(schema)} - converted
    classical = {name for domain, name in CONVERTERS if domain == ML}
    all_classical = {s.name for s in onnx.defs.get_all_schemas() if s.domain == ML}
    rows = {
        "`ai.onnx`, converted": converted,
        "`ai.onnx`, expanded": expanded,
        f"`{MICROSOFT}`, converted": {name for domain, name in CONVERTERS if domain == MICROSOFT},
        f"`{ML}`, converted": classical,
        "`ai.onnx`, not supported": {schema.name for schema in schemas} - converted - expanded,
        f"`{ML}`, not supported": all_classical - classical,
    }
    lines = [f"| {kind} | {len(row)} | {', '.join(sorted(row))} |" for kind, row in rows.items()]
    return "\n".join(["| Domain | Count | Operators |", "| --- | --- | --- |", *lines])


if __name__ == "__main__":
    print(table())
