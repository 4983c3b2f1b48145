"""Small language models, in the forms that Optimum and onnxruntime-genai's builder export."""

import json

import numpy as np
import onnx
from onnx_support import Builder
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, HEADS, SHARED, SIZE, LIMIT, LAYERS = 40, 4, 2, 16, 600, 2
WIDTH = HEADS * SIZE


def by_concat(g, x, past, mask, places):
    """Grouped attention as transformers writes it."""

    def heads(count):
        projected = g.MatMul(x, g.weights(WIDTH, count * SIZE))
        return g.Transpose(g.Reshape(projected, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])

    def repeated(own):
        spread = g.Expand(g.Unsqueeze(own, [2]), [1, 1, HEADS // SHARED, 1, 1])
        return g.Reshape(spread, [0, HEADS, -1, SIZE])

    present = [g.Concat(own, heads(SHARED), axis=-2) for own in past]
    scores = g.MatMul(heads(HEADS), g.Transpose(repeated(present[0]), perm=[0, 1, 3, 2]))
    keys = g.Sub(g.CumSum(mask, 1), 1)
    is_seen = g.LessOrEqual(g.Unsqueeze(keys, [1, 2]), g.Unsqueeze(places, [1, 3]))
    weights = g.Softmax(g.Add(g.Mul(scores, 0.25), g.Where(is_seen, 0.0, -np.inf)))
    mixed = g.Transpose(g.MatMul(weights, repeated(present[1])), perm=[0, 2, 1, 3])
    return g.Reshape(mixed, [0, 0, WIDTH]), *present


def by_operator(g, x, past, mask, _):
    last = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), 1), to=onnx.TensorProto.INT32)
    total = g.Cast(g.Gather(g.Shape(mask), 1), to=onnx.TensorProto.INT32)
    angles = np.outer(np.arange(LIMIT), 0.5 ** np.arange(SIZE // 2))
    packed = g.MatMul(x, g.weights(WIDTH, (HEADS + 2 * SHARED) * SIZE))
    operands = packed, "", "", *past, last, total, np.cos(angles), np.sin(angles)
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    return g.ms("GroupQueryAttention", *operands, outputs=3, **settings)


def decoder(attention, given_back=lambda g, present: present):
    g, presents = Builder(), {}
    ids, places = (g.input("b", "n", dtype="int64", name=n) for n in ("input_ids", "position_ids"))
    mask = g.input("b", "total", dtype="int64", name="attention_mask")
    x = g.Add(g.Gather(g.weights(WORDS, WIDTH), ids), g.Gather(g.weights(LIMIT, WIDTH), places))
    for layer in range(LAYERS):
        names = [f"{layer}.key", f"{layer}.value"]
        past = [g.input("b", SHARED, "p", "size", name=f"past_key_values.{n}") for n in names]
        mixed, *present = attention(g, x, past, mask, places)
        x = g.Add(x, g.Tanh(g.MatMul(mixed, g.weights(WIDTH, WIDTH, scale=0.1))))
        presents |= {
            f"present.{n}": given_back(g, own) for n, own in zip(names, present, strict=True)
        }
    logits = g.Add(g.MatMul(x, g.weights(WIDTH, WORDS)), g.weights(WORDS))
    outputs = {"logits": logits, **presents}
    g.nodes += [onnx.helper.make_node("Identity", [own], [name]) for name, own in outputs.items()]
    return g.model(*outputs)


def export(folder, model, **config):
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "onnx/model.onnx")
    config = {"head_dim": SIZE, "max_position_embeddings": LIMIT, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder):
    """Token n is the word ``wn``."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
