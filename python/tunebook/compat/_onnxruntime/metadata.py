"""Descriptions of a model. ONNX Runtime's own classes for them cannot be made from Python."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    #: Such as "tensor(float)".
    type: str
    _shape: list[int | str | None]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers fill in its sizes."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self._shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
