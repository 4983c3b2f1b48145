"""Turns text into tokens and back, with the tokenizer and the chat template of a model's folder."""

import os
from collections.abc import Callable
from pathlib import Path

from tunebook._errors import TunebookError, require_extra
from tunebook._measure.without_torch import without_torch


class Tokenizer:
    """For a process of our own, as it keeps transformers from importing PyTorch."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise TunebookError(f"{folder} has no tokenizer.json. Copy the model's own there.")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        with without_torch():
            load = require_extra("generate", "Text").AutoTokenizer.from_pretrained
            try:
                self._own = load(folder, local_files_only=True, trust_remote_code=False)
            except Exception as error:  # its errors have no common base
                raise TunebookError(f"cannot read the tokenizer in {folder}: {error}") from error

    def encode(self, prompt: str, as_chat: bool) -> list[int]:
        """With ``as_chat``, a model that has a chat template gets it as a user's message."""
        is_chat = as_chat and bool(self._own.chat_template)
        if is_chat:
            chat = [{"role": "user", "content": prompt}]
            prompt = self._own.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(self._own.encode(prompt, add_special_tokens=not is_chat))

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """Return a function that gives each token's text. A character may take several tokens."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(prompt, skip_special_tokens=True)
        return lambda token: stream.step(self._own.backend_tokenizer, token) or ""
