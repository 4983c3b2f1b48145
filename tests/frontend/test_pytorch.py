"""PyTorch's exported programs, as objects and as files."""

import json

import numpy as np
import pytest
from tvm_support import invoke

import tunebook
from tunebook._compiler.frontend.onnx import operators  # noqa: F401 (fills the table)
from tunebook._compiler.frontend.onnx.node import CONVERTERS

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
Dim = torch.export.Dim


class Net(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.forward = torch.nn.Linear(8, 4), forward.__get__(self)
        self.register_buffer("count", torch.zeros(1))


def dense(net, x):
    return net.dense(x).tanh()


def export(forward, *arguments, named=None, varying=None):
    return torch.export.export(Net(forward).eval(), arguments, named, dynamic_shapes=varying)


def assert_close(outputs, *wanted):
    for got, tensor in zip(outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(got, tensor.detach().numpy(), atol=1e-5, strict=True)


def test_a_file_is_tuned_compiled_and_checked(tmp_path):
    model, db, library = (tmp_path / name for name in ("m.pt2", "db", "m.so"))
    torch.export.save(program := export(dense, x := torch.randn(3, 8)), model)
    tunebook.tune(program, db=db, trials=2)
    answer = json.loads(invoke("compile", model, "--db", db, "-o", library, "--json").stdout)
    assert {kernel["source"] for kernel in answer["kernels"]} == {"exact"}
    assert (answer["check"]["status"], answer["check"]["reference"]) == ("passed", "PyTorch")
    assert_close({"": tunebook.load(library)(x=x)["output"]}, program.module()(x))
    answer = json.loads(invoke("check", model, library, "--json").stdout)
    assert (answer["ok"], min(answer["median_s"], answer["reference_s"]) > 0) == (True, True)


def test_keyword_nested_constant_and_unused_inputs_and_nested_outputs():
    def forward(net, pair, factor, unused, *, more, absent=None, shift):
        y = net.dense(pair[0] - pair[1]) * factor + shift
        return {"logits": y, "nothing": None, "state": (y, more["ids"] + 1)}

    pair, unused, shift = [torch.randn(2, 8), torch.randn(8)], torch.ones(1), torch.randn(4)
    named = {"shift": shift, "absent": None, "more": {"ids": torch.arange(3)}}
    program = export(forward, pair, 3, unused, named=named)
    wanted = program.module()(pair, 3, unused, **named)
    program.example_inputs = None
    compiled = tunebook.compile(program)
    assert compiled.check.status == "passed"
    outputs = compiled(
        pair_0=pair[0], pair_1=pair[1], unused=unused, shift=shift, more_ids=torch.arange(3)
    )
    assert list(outputs) == ["logits", "state.0", "state.1"]
    assert_close(outputs, wanted["logits"], *wanted["state"])


def test_bounded_dimensions_become_ranges(tmp_path):
    def forward(net, x, longer):
        return net.dense(x) + longer[1:], x.sum(0)

    rows = Dim("rows", max=20)
    inputs = torch.randn(3, 8), torch.randn(4, 4)
    program = export(forward, *inputs, varying=({0: rows}, {0: rows + 1}))
    torch.export.save(program, tmp_path / "m.pt2")
    compiled = tunebook.compile(tmp_path / "m.pt2")
    assert compiled.check.status == "passed"
    for count in (1, 20):
        inputs = torch.randn(count, 8), torch.randn(count + 1, 4)
        assert_close(compiled(*inputs), *Net(forward)(*inputs))
    with pytest.raises(tunebook.TunebookError, match="21"):
        compiled(torch.randn(21, 8), torch.randn(22, 4))
    with pytest.raises(tunebook.TunebookError, match="cannot be 30: it was exported for sizes"):
        tunebook.prepare(program, shapes={"x": [30, 8], "longer": [31, 4]})


def test_a_dimension_with_no_bound_takes_any_size_or_a_range():
    program = export(dense, torch.randn(3, 8), varying=({0: Dim.DYNAMIC},))
    assert_close(tunebook.compile(program)(x := torch.randn(5000, 8)), program.module()(x))
    compiled = tunebook.compile(program, shapes={"x": [(1, 50), 8]}, check=False)
    assert_close(compiled(x := torch.randn(50, 8)), program.module()(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_pass_their_check(dtype, caplog):
    program = torch.export.export(Net(dense).to(dtype), (torch.randn(3, 8, dtype=dtype),))
    x = torch.randn(8, 3, dtype=dtype).T
    compiled = tunebook.compile(program, inputs={"x": x})
    assert compiled.check.status == "passed"
    assert "cannot build" not in caplog.text
    wanted = program.module()(x).detach().float()
    np.testing.assert_allclose(compiled(x)["output"].astype("float32"), wanted, atol=0.02)


def test_the_guards_of_a_program_are_kept(tmp_path):
    def forward(net, pair, *, shift):
        x, y = pair
        if x.shape[0] % 4 == 0 or (x.shape[0] != 2 * y.shape[0] and y.shape[0] < shift.shape[0]):
            return x.sum()
        return x.mean() + y.sum() + shift.sum()

    auto, ones = {0: Dim.AUTO}, torch.ones
    varying = {"pair": (auto, auto), "shift": auto}
    program = export(forward, (ones(7), ones(5)), named={"shift": ones(3)}, varying=varying)
    torch.export.save(program, tmp_path / "m.pt2")
    shapes = {name: [(2, 31)] for name in ("pair_0", "pair_1", "shift")}
    for source in (program, tmp_path / "m.pt2"):
        compiled = tunebook.compile(source, shapes=shapes)
        assert compiled(ones(9), ones(4), ones(2))["output"] == 7
        for sizes, cause in [((8, 5, 3), "% 4 != 0"), ((7, 2, 3), ">= shift")]:
            with pytest.raises(tunebook.TunebookError, match=f"exported only for .*{cause}"):
                compiled(*map(ones, sizes))
    with pytest.raises(tunebook.TunebookError, match=r"exported only for .*% 4 != 0"):
        tunebook.prepare(program, shapes=shapes | {"pair_0": [8]})


def test_assertions_and_negative_indices_raise():
    def checked(x):
        torch._assert_async(x.sum() < 100, "too much")
        return x + 1

    def forward(net, x, count, ids):
        torch._check(count.item() > 2)
        table = net.dense.weight
        return (
            torch.cond(x[0] > 0, checked, torch.neg, (x,)),
            torch.nn.functional.embedding(ids[0], table),
            table.index_select(0, ids[1]),
            x.gather(0, ids[2]),
            x[x != 0].max(),
            x.scatter(0, ids[3], 1.0),
            x.index_add(0, ids[4], x[:1]),
            torch.nn.functional.one_hot(ids[5], 4),
        )

    x, count, ids = torch.ones(4), torch.tensor(3), torch.zeros(6, 1, dtype=torch.int64)
    compiled = tunebook.compile(export(forward, x, count, ids), check=False)
    for good in (x, -x * torch.tensor([1, -200, 0, 0])):
        assert_close(compiled(good, count, ids), *Net(forward)(good, count, ids))
    cases = [((x * 50, count, ids), "too much"), ((x, count - 1, ids), "assertion failed")]
    cases += [((x * 0, count, ids), ">= 1")]
    cases += [((x, count, -row[:, None]), "out of range") for row in torch.eye(6).long()]
    for inputs, cause in cases:
        with pytest.raises(tunebook.TunebookError, match=cause):
            compiled(*inputs)


def test_arithmetic_on_sizes_is_pythons():
    def forward(net, x):
        n = x.shape[0]
        return x[:1] * ((n - 95) // 2), x[:1] * torch.sym_int(n * 0.7), x[:1] / n**0.5

    program = export(forward, torch.ones(50), varying=({0: Dim("n", min=2, max=100)},))
    compiled = tunebook.compile(program, check=False)
    assert_close(compiled(x := torch.ones(90)), *Net(forward)(x))


def test_a_mismatch_with_pytorch_names_its_node(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), lambda x: x.apply("tanh") * 1.01)
    with pytest.raises(tunebook.TunebookError, match=r"against PyTorch.*\(Tanh\)"):
        tunebook.compile(export(dense, torch.randn(3, 8)))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda net, x: x + net.count.add_(1), "changes its 'count'"),
        (lambda net, x: x.add_(1) * 2, "changes its input 'x'"),
        (lambda net, x: torch.linalg.eigh(x)[0], "eigh.* is not supported"),
        (lambda net, x: (x + 1).as_strided((2, 2), (1, 2)), "how tensors lie in memory"),
    ],
)
def test_what_a_library_cannot_do_is_refused(forward, cause):
    with pytest.raises(tunebook.TunebookError, match=cause):
        tunebook.prepare(export(forward, torch.randn(3, 3)))


def test_a_checkpoint_is_not_taken_for_a_program(tmp_path):
    torch.save(Net(dense).state_dict(), tmp_path / "m.pt")
    with pytest.raises(tunebook.TunebookError, match="no exported PyTorch program"):
        tunebook.prepare(tmp_path / "m.pt")
