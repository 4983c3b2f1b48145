"""torch.compile with our backend, beside eager PyTorch."""

import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from tunebook._api.torch_backend import cache  # noqa: E402

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("", PROJECT["entry-points"]["torch_dynamo_backends"]["tunebook"], "").load()


@pytest.fixture
def compiled(tmp_path):
    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "tunebook leaves")
        options = {"cache_dir": tmp_path}
        yield lambda net, dynamic=None, **more: torch.compile(
            net, backend=BACKEND, dynamic=dynamic, options=options | more
        )


def small_net():
    layers = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(), torch.nn.ReLU()
    return torch.nn.Sequential(*layers).eval()


def test_a_change_to_the_weights_is_noticed_and_libraries_are_kept(compiled, tmp_path, monkeypatch):
    net, x = small_net(), torch.randn(4, 16)
    fast = compiled(net)

    def change():
        net[0].weight.data[3, 5] += 4

    # With its second change, a weight becomes an input.
    for step, count in [(lambda: None, 1), (change, 2), (change, 3), (change, 3)]:
        step()
        for _ in range(2):
            torch.testing.assert_close(fast(x), net(x))
        assert len(list(tmp_path.glob("*.so"))) == count

    net[0].weight.data[3, 5] = (fresh := small_net())[0].weight[3, 5]
    torch.testing.assert_close(fast(x), net(x))
    torch.testing.assert_close(compiled(fresh)(x), fresh(x))
    torch.compiler.reset()
    monkeypatch.delattr(cache, "compile")
    torch.testing.assert_close(compiled(fresh)(x), fresh(x))


def test_changes_that_pytorch_does_not_count_are_noticed(compiled):
    net = torch.nn.Sequential(torch.nn.Embedding(100, 128), torch.nn.Linear(128, 128))
    ids, fast = torch.tensor([7]), compiled(net)
    fast(ids)
    net[0].weight.data[7] += 1
    torch.testing.assert_close(fast(ids), net(ids))
    net[1].weight.grad = torch.zeros(128, 128).index_fill(0, torch.tensor(60), 1)
    torch.optim.SGD([net[1].weight], lr=1, fused=True).step()
    torch.testing.assert_close(fast(ids), net(ids))

    with torch.inference_mode():
        norm, x = torch.nn.BatchNorm1d(100).eval(), torch.ones(2, 100)
        (fast := compiled(norm))(x)
        norm.running_mean[3] = 5
        torch.testing.assert_close(fast(x), norm(x))


def test_trusted_weights_go_by_pytorchs_count(compiled):
    net, x = torch.nn.Linear(3, 1), torch.ones(3)
    first = (fast := compiled(net, trust_weights=True))(x)
    net.weight.data[0, 0] += 1
    assert fast(x) == first
    net.weight.add_(1)
    torch.testing.assert_close(fast(x), net(x))


def test_a_later_call_raises_as_pytorch_does(compiled):
    table = torch.nn.Embedding(10, 2)

    def looked_up(ids):
        torch._assert_async((ids != 3).all())
        return table(ids)

    fast = compiled(looked_up)
    for index, error in [(3, RuntimeError), (-1, IndexError), (10, IndexError)]:
        torch.testing.assert_close(fast(torch.tensor([1])), table.weight[1:2])
        with pytest.raises(error):
            fast(torch.tensor([index]))


def test_max_error_lets_layers_take_fewer_bits(compiled):
    net, x = torch.nn.Linear(512, 512).eval(), torch.randn(128, 512)
    error = (compiled(net, max_error="1%")(x) - net(x)).norm() / net(x).norm()
    assert 1e-5 < error < 0.01


def test_a_mode_is_accepted(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fast = torch.compile(lambda x: x + 1, backend=BACKEND, mode="max-autotune")
    assert fast(torch.ones(1)) == 2
    assert list(tmp_path.glob("tunebook/*.so"))


def test_modules_of_one_class_keep_their_own_weights_and_outputs_their_strides(compiled):
    class Turned(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).T.relu()

    x, nets = torch.randn(4, 8), [Turned(8, 6), Turned(8, 6)]
    with torch.inference_mode():
        for net in nets * 2:
            torch.testing.assert_close(compiled(net)(x), net(x), check_stride=True)


def test_sizes_and_numbers_may_vary(compiled):
    net = small_net()

    def scaled(x, factor):
        return net(x).reshape(x.shape[0], 2, 16) * factor

    fast = compiled(scaled, dynamic=True)
    for rows, factor in [(5, 0.5), (7, 0.5), (5, 1.5)]:
        x = torch.randn(rows, 16)
        torch.testing.assert_close(fast(x, factor), scaled(x, factor))


def test_a_graph_is_tuned_once(compiled, tmp_path, monkeypatch):
    net, x = torch.nn.Linear(16, 32), torch.randn(4, 16)
    for _ in range(2):
        torch.testing.assert_close(compiled(net, db=tmp_path / "db", trials=2)(x), net(x))
        torch.compiler.reset()
        monkeypatch.setattr(cache, "tune", None)
    assert (tmp_path / "db/database_tuning_record.json").stat().st_size


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "changes its input"),
        (lambda x: (x + 1).as_strided((2, 2), (1, 2)) * 2, "lie in memory"),
        (lambda x: x[1:], "returns a view"),
        (lambda x: x + torch.rand_like(x), "draws random numbers"),
        (lambda x: x.bfloat16() * 2, "bfloat16"),
        (lambda x: torch.special.airy_ai(x), "airy_ai"),
    ],
)
def test_what_we_cannot_take_runs_in_pytorch_with_one_warning(compiled, function, reason):
    fast, ours, theirs = compiled(function), torch.ones(4), torch.ones(4)
    with pytest.warns(UserWarning, match=reason) as caught:
        found = [fast(ours) for _ in range(2)][-1]
    torch.manual_seed(0)
    torch.testing.assert_close((found, ours), ([function(theirs) for _ in range(2)][-1], theirs))
    assert sum("tunebook" in str(warning.message) for warning in caught) == 1


def test_training_runs_in_pytorch(compiled):
    net = torch.nn.Linear(3, 1)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        compiled(net)(torch.ones(3)).backward()
    assert net.weight.grad.tolist() == [[1, 1, 1]]


def test_one_library_serves_a_range_of_sizes(compiled, tmp_path):
    net = small_net()
    fast = compiled(net, dynamic=True)
    for rows, libraries in [(5, 1), (64, 1), (2, 1), (65, 2), (200, 2)]:
        x = torch.randn(rows, 16)
        torch.testing.assert_close(fast(x), net(x))
        assert len(list(tmp_path.glob("*.so"))) == libraries
