"""Generates text with small language models, beside ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from language_models import (
    LIMIT,
    SHARED,
    SIZE,
    WORDS,
    by_concat,
    by_operator,
    decoder,
    export,
    write_tokenizer,
)
from onnx_support import Builder, session
from tvm_support import invoke

import tunebook
from tunebook._compiler.frontend.onnx.decoder import write_step
from tunebook._generation.sampling import Sampler


def greedy(model, prompt, count):
    """The reference reads the whole text again for each token."""
    reference, tokens = session(model), list(prompt)
    empty = {v.name: np.zeros((1, SHARED, 0, SIZE), "float32") for v in model.graph.input[3:]}
    for _ in range(count):
        ids, places = np.array([tokens]), np.arange(len(tokens))[None]
        feeds = {"input_ids": ids, "position_ids": places, "attention_mask": np.ones_like(ids)}
        tokens.append(int(reference.run(["logits"], feeds | empty)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def prompt_of(length):
    return np.random.default_rng(length).integers(0, WORDS, length).tolist()


@pytest.mark.parametrize("attention", [by_concat, by_operator])
def test_conversations_follow_onnx_runtime_and_keep_their_own_state(attention, tmp_path):
    model = decoder(attention)
    generator = tunebook.Generator(export(tmp_path, model), threads=2)
    names = [kernel.name for kernel in generator._model._signature.kernels]
    assert "append" in names
    for length in 1, 9, 300:  # the longest is read in two parts
        assert list(generator.generate(prompt_of(length), 12)) == greedy(
            model, prompt_of(length), 12
        )

    ours, other = generator.conversation(), generator.conversation()
    # The cache grows in the middle of these, and the other conversation takes turns with it.
    turns = zip(ours.generate(prompt_of(120), 150), other.generate([3], 150), strict=True)
    first = [token for token, _ in turns]
    assert first == greedy(model, prompt_of(120), 150)
    second = list(ours.generate([5, 6], 8))
    assert second == greedy(model, [*prompt_of(120), *first, 5, 6], 8)
    assert ours.tokens == [*prompt_of(120), *first, 5, 6, *second]

    assert len(list(generator.generate(prompt_of(LIMIT - 3)))) == 3
    drawn = [list(generator.generate([1], 20, temperature=1.5, seed=seed)) for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]
    mistakes = {"empty": [], "no token 40": [WORDS], "limit of 600": [1] * 601, "flat list": "hi"}
    for cause, prompt in mistakes.items():
        with pytest.raises(tunebook.TunebookError, match=cause):
            generator.generate(prompt)


def test_the_command_uses_the_chat_template_and_stops_at_the_end_token(tmp_path):
    model = decoder(by_concat)
    write_tokenizer(tmp_path)
    template = "w1 {{ messages[0].content }} {% if add_generation_prompt %}w2{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    wanted = greedy(model, [1, 7, 8, 2], 12)
    end = max(wanted, key=wanted.index)
    export(tmp_path, model, eos_token_id=[end])

    command = "generate", tmp_path / "onnx/model.onnx", "--prompt", "w7 w8", "--threads", 2
    done = json.loads(invoke(*command, "--json").stdout)
    assert done["tokens"] == wanted[: wanted.index(end)] != []
    assert done["text"].split() == [f"w{token}" for token in done["tokens"]]
    assert min(done["prompt_s"], done["decode_s"]) > 0
    (first,) = greedy(model, [7, 8], 1)
    plain = invoke(*command, "--no-chat", "--max-tokens", 1)
    assert plain.stdout.split() == [f"w{first}"] * (first != end)
    assert "Read 2 tokens" in plain.stderr


def test_only_the_last_position_is_multiplied_by_the_vocabulary(tmp_path):
    write_step(
        export(tmp_path, decoder(by_concat)) / "onnx/model.onnx", tmp_path / "step", None, SIZE
    )
    nodes = onnx.load(tmp_path / "step", "protobuf").graph.node
    last = [node for node in nodes if node.op_type == "MatMul"][-1]
    assert [node.op_type for node in nodes if last.input[0] in node.output] == ["Slice"]


def test_what_is_no_decoder_is_refused_by_name(tmp_path):
    g = Builder()
    sliding = decoder(by_concat, lambda g, present: g.Slice(present, [-4], [2**31], [2]))
    models = {
        "does not take input_ids": g.model(g.Relu(g.input(3))),
        r"past_key_values\.0\.key.*other than this past": sliding,
    }
    for number, (cause, model) in enumerate(models.items()):
        with pytest.raises(tunebook.TunebookError, match=cause):
            tunebook.Generator(export(tmp_path / str(number), model))
    with pytest.raises(tunebook.TunebookError, match="holds no ONNX model"):
        tunebook.Generator(tmp_path)


@given(st.integers(0, 99), st.sampled_from([0.3, 1.0, 2.0]), st.sampled_from([0.1, 0.6, 0.9, 1.0]))
def test_tokens_are_drawn_from_the_likeliest_in_their_proportions(seed, temperature, top_p):
    logits = np.random.default_rng(seed).normal(size=6).astype("float32")
    shares = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    is_kept = np.array([shares[shares > share].sum() < top_p for share in shares])
    sampler = Sampler(temperature, top_p, seed)
    counts = np.bincount([sampler.pick(logits) for _ in range(600)], minlength=6)
    assert not counts[~is_kept].any()
    np.testing.assert_allclose(counts / 600, shares * is_kept / shares[is_kept].sum(), atol=0.09)
