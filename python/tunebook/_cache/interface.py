"""What ONNX Runtime says of a model. It is cached, since asking it means loading the model."""

from typing import Any

from tunebook._cache.store import Notes

_SIDES = "inputs", "outputs", "overridable_initializers"
_FACTS = "producer_name", "graph_name", "domain", "description", "graph_description", "version"


def interface_of(session: Any) -> Notes:
    meta = session.get_modelmeta()
    facts = {name: getattr(meta, name) for name in (*_FACTS, "custom_metadata_map")}
    return {"metadata": facts} | {
        side: [[arg.name, arg.type, arg.shape] for arg in getattr(session, f"get_{side}")()]
        for side in _SIDES
    }
