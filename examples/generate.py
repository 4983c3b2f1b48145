"""Generate text with a language model whose cache grows, choosing the likeliest token each time.

    tunebook compile gpt2_prefill.onnx --dim length=1..512 -o prompt.so
    tunebook compile gpt2_decode.onnx --dim past=0..1023 --dim total=1..1024 -o step.so
    python examples/generate.py prompt.so step.so tokenizer.json "Once upon a time"

``benches/zoo.py`` writes the two models. The tokenizer is distilgpt2's, and is read by the package
``tokenizers``.
"""

import itertools
import sys

import numpy as np

import tunebook


def generate(read_prompt, step, tokens):
    """Yield the tokens that follow these. Both models give logits, and then the cache."""
    ids, length = np.array([tokens]), len(tokens)
    outputs = read_prompt(ids, np.ones_like(ids), np.arange(length)[None])
    for position in itertools.count(length):
        logits, *cache = outputs.values()
        token = int(logits[0, -1].argmax())
        yield token
        mask = np.ones((1, position + 1), "int64")
        # The cache goes back in as it came out, so nothing copies it on the way.
        outputs = step(np.array([[token]]), mask, np.array([[position]]), *cache)


if __name__ == "__main__":
    from tokenizers import Tokenizer

    if len(sys.argv) != 5:
        sys.exit(__doc__)
    models, tokenizer = map(tunebook.load, sys.argv[1:3]), Tokenizer.from_file(sys.argv[3])
    prompt = tokenizer.encode(sys.argv[4]).ids
    print(tokenizer.decode([*prompt, *itertools.islice(generate(*models, prompt), 40)]))
