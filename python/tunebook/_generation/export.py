"""Finds a language model and its settings in the folder that its exporter wrote."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook._errors import TunebookError


@dataclass(frozen=True)
class Export:
    model: Path
    #: The folder with the settings and the tokenizer. On a model hub it is above the model's own.
    folder: Path
    end_tokens: frozenset[int]
    #: The most tokens in a sequence, and the shape of its cache, where the settings say.
    limit: int | None
    heads: int | None
    head_size: int | None


def read_export(path: Path) -> Export:
    if not path.exists():
        raise TunebookError(
            f"{path} is not there. Give an exported model's folder or its ONNX file."
        )
    near = [path] if path.is_dir() else [path.parent, path.absolute().parent.parent]
    names = "genai_config.json", "config.json"
    near = near if near[0].absolute().name == "onnx" else near[:1]
    folder = next((own for own in near if any((own / n).is_file() for n in names)), near[0])
    genai, config = _settings(folder / names[0]).get("model", {}), _settings(folder / names[1])
    decoder, config = genai.get("decoder", {}), config.get("text_config", config)

    ends = (_settings(folder / "generation_config.json"), genai, config)
    end: Any = next(
        (own["eos_token_id"] for own in ends if own.get("eos_token_id") is not None), []
    )
    queries = config.get("num_attention_heads") or config.get("n_head")
    hidden = config.get("hidden_size") or config.get("n_embd")
    return Export(
        _model_in(path, decoder.get("filename")) if path.is_dir() else path,
        folder,
        frozenset(end if isinstance(end, list) else [end]),
        genai.get("context_length")
        or config.get("max_position_embeddings")
        or config.get("n_positions"),
        decoder.get("num_key_value_heads") or config.get("num_key_value_heads") or queries,
        decoder.get("head_size")
        or config.get("head_dim")
        or (hidden and queries and hidden // queries),
    )


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TunebookError(f"cannot read {path}: {error}") from error


def _model_in(folder: Path, named: str | None) -> Path:
    found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    usual = [path for path in found if path.name == (named or "model.onnx")]
    if usual or len(found) == 1:
        return (usual or found)[0]
    if not found:
        raise TunebookError(
            f"{folder} holds no ONNX model. Export one with optimum-cli or onnxruntime-genai."
        )
    names = ", ".join(str(path.relative_to(folder)) for path in found)
    raise TunebookError(f"{folder} holds several models, so name one of them: {names}")
