"""PyTorch's operators on edge values, beside eager PyTorch. Each family is one compiled program."""

import math

import pytest

import tunebook

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
F, tensor, INF, NAN = torch.nn.functional, torch.tensor, math.inf, math.nan

EDGES = tensor([NAN, -INF, -3e38, -200, -7, -1, -0.0, 0, 1e-30, 1e-9, 0.1, 1, 8, 95, 1e10, INF])
WHOLE = tensor([-(2**62) - 1, -1_700_000_001, -7, -1, 0, 5, 2**24 + 1, 2**53 + 1])
RANDOM = torch.randn(2, 4, 7, 6, generator=torch.Generator().manual_seed(0))
ROWS = tensor([[1, NAN, 5, NAN], [2, 7, 7, 2], [-INF] * 4, [INF, -INF, 0, INF]])
PLACES = tensor([[0, 2, 2], [1, 1, 1]])
SEEN = torch.ones(7, 7, dtype=torch.bool).tril(-1)
attend, resize = F.scaled_dot_product_attention, F.interpolate


def filled(x, values):
    y = x.clone()
    y[1:] = values
    return y


#: For each family: its inputs, and Python's text for each output, which also names it in a failure.
FAMILIES = {
    "unary": (
        {"x": EDGES},
        """x.atanh(); x.log1p(); x.expm1(); F.logsigmoid(x); x.erfc(); x.log2().floor()
        x.log10(); x.sign(); x.signbit(); x[:6].angle(); x.logit(); x.logit(1e-3); x.trunc()
        x.frac(); x.isfinite(); x.round(decimals=-1); x.nan_to_num(); x.nanmean()
        x[3:14].nansum(); x**0.5; x**-0.5; x + 1e-9; (x * 1.000005 - x).sign(); x.exp2()
        x.softmax(0); F.softplus(x); x.relu(); x.clamp(-1, 1); x.sigmoid(); x.tanh()
        x.bool(); F.threshold(x, 0.5, 2); F.softshrink(x); F.hardshrink(x)
        torch.ops.aten.elu(x, 1.5, 2.0, 0.5).clamp(1e-3); x[3:].logcumsumexp(0)""",
    ),
    "binary": (
        {"a": EDGES[:, None].clone(), "b": EDGES},
        """a.logaddexp(b); a.logaddexp2(b + 3); a.atan2(b); a.hypot(b); a.copysign(b)
        a.xlogy(b); a[3:14] // b[10:]; a[3:15] % b[10:]; a.fmod(b[11:])
        a.div(b, rounding_mode="trunc"); a.isclose(b); a.heaviside(b); a.maximum(b)
        a.minimum(b); a.fmax(b); a.fmin(b); a != b; a.pow(b); torch.special.xlog1py(a, b)
        5 % b; a.copysign(-1); a.clamp(b, b + 1)""",
    ),
    "float64": (
        {"x": tensor([-1e300, 0.1, 1e300, INF], dtype=torch.float64)},
        """x.isinf(); x.isposinf(); x.clamp(max=1e200); x.masked_fill(x < 0, -1e299); x.log2()
        torch.full_like(x, 0.1) == x; x.where(x > 0, 1e100); x * 1e-290
        x.new_full((1,), 1e99)""",
    ),
    "integers": (
        {"i": WHOLE, "d": tensor([[3], [-7]]), "u": tensor([0, 1, 200, 255], dtype=torch.uint8)},
        """i.div(3, rounding_mode="trunc"); i.div(d, rounding_mode="floor"); i // d; i % d
        i.fmod(d); i.div(d, rounding_mode="trunc"); i**9; d ** u[:2]; 2 ** d.abs(); i >> 3
        i << 2; u >> 1; u << 1; i / 3; i * 0.5; i > 4.5; i.clamp(0.5, 6.5); i.isnan()
        i.isinf(); i.sign(); i.log1p(); u // 7; u.sum(); u.cumsum(0); u[1:].prod(0)
        (u > 0).cumsum(0); u.any(); u - 1; u.argmax(); i.cumsum(0); i.max()
        i.sort(descending=True)[0]; torch.cat([u, i]); u.mean(dtype=torch.float32); i.round()
        i.int().atan2(d); (u > 0) + (u > 1); (u > 0).amax(); torch.arange(0, 1.2, 0.1)
        i.abs(); -u""",
    ),
    "reductions": (
        {"x": ROWS, "none": torch.zeros(3, 0), "r": RANDOM[0, 0]},
        """x.argmax(1); x.argmin(1); x.argmax(keepdim=True); x.max(1)[0]; x.max(1)[1]
        x.min(0)[1]; x.amax(1); x.amin(); x.sort(stable=True)[1]
        x.sort(descending=True, stable=True)[1]; x.topk(2)[0]; x.topk(2, largest=False)[0]
        x.logsumexp(1); x.diagonal(); x.diagonal(1); x.trace(); x.any(1); x.all()
        none.any(1); none.all(1); none.sum(1); none.mean(1); r[r > 9].mean(); r[r > 9].std()
        r[r > 0].var(); r[r > 0].mean(); none.reshape(0, 3); x.tril(-1); r.var(1); r.std()
        r.norm(keepdim=True); r.norm(3, 1); x.count_nonzero(1); x.log_softmax(1)
        torch.addmm(x, r[:4], r[:4].T, beta=0); torch.addmv(x[0], r[:4], r[0], beta=0)
        torch.baddbmm(x, r[None, :4], r[None, :4].mT, beta=0); F.max_pool2d(x[None], 2)
        x.cumsum(1)""",
    ),
    "indices": (
        {"x": ROWS[1:], "at": PLACES, "r": RANDOM[0, 0], "m": tensor([True, False, True])},
        """r.scatter_reduce(1, at, r, "mean")
        r.scatter_reduce(1, at, r, "mean", include_self=False)
        r.scatter_reduce(1, at, x, "amax", include_self=False); r.scatter_add(1, at, r)
        r[-at]; r.scatter(1, at[:1, :2], r); r.gather(1, at)
        r.scatter_reduce(1, at, x.sqrt(), "amin"); r.tensor_split(at[0, 1:2])[1]; at.unique()
        r.index_add(0, at[0], r[:3]); r.squeeze(0); r.index_copy(1, at[0, :2], r[:, :2])
        r.index_fill(0, -at[0], 2); r.narrow(0, -2, 2); filled(r, r[0])
        x.index_put([m, at[0, 1:2]], r[0, 0]); x[m, at[0, 1:2]]; x[:, at[0]][m]
        F.one_hot(at, 4); r.roll(-9, 1); r.flip(0); r.repeat_interleave(2, -1)
        r.unfold(0, 3, 2); r.diag_embed(); F.pad(r, (-1, 2), value=-INF)
        F.cross_entropy(r[:3], at[0], label_smoothing=0.2)
        F.nll_loss(r[:3], at[0], ignore_index=0)""",
    ),
    "images": (
        {"x": RANDOM},
        """resize(x, scale_factor=1.5, mode="bilinear")
        resize(x, scale_factor=2, mode="bilinear")
        resize(x, scale_factor=1.7, mode="bilinear", align_corners=True)
        resize(x, scale_factor=1.4); resize(x[0], scale_factor=1.3, mode="linear")
        resize(x, (46, 74)); resize(x, (14, 12)); resize(x[0], 9, mode="linear")
        resize(x[0], scale_factor=2, mode="linear"); resize(x, (3, 1), mode="bilinear")
        resize(x, (5, 9), mode="bicubic"); F.avg_pool2d(x, 3, 2, 1)
        resize(x, (3, 4), mode="bilinear", antialias=True)
        resize(x, (9, 9), mode="nearest-exact"); F.avg_pool2d(x, 3, 2, 1, divisor_override=2)
        F.avg_pool2d(x, 2, ceil_mode=True); F.adaptive_avg_pool2d(x, (3, 4))
        F.conv3d(x[None], x.reshape(1, 2, 4, 7, 6)[..., :2])
        F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)""",
    ),
    "attention": (
        {"q": RANDOM, "seen": SEEN, "spoilt": RANDOM.index_fill(2, tensor(3), NAN)},
        """attend(q, q, q, seen); attend(q, q, q, seen.float().log())
        attend(spoilt, q, q, seen); attend(q, q, q, seen * 1e30 - 1e30)
        attend(q[..., :3, :], q, q, is_causal=True, scale=0.1)
        attend(q, q[:, :2], q[:, :2], seen, enable_gqa=True)
        attend(q[0], q[0], q[0], seen[0:1])""",
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_agree_with_pytorch_on_edge_values(family):
    inputs, text = FAMILIES[family]
    formulas = [formula.strip() for formula in text.replace("\n", ";").split(";")]

    class Family(torch.nn.Module):
        def forward(self, given):
            return [eval(formula, globals(), given) for formula in formulas]

    compiled = tunebook.compile(torch.export.export(Family(), (inputs,)), check=False)
    outputs, wrong = compiled(*inputs.values()).values(), []
    for formula, found, wanted in zip(formulas, outputs, Family()(inputs), strict=True):
        # Results of sums may cancel. The others must be right however small they are.
        atol = 1e-37 if family in ("unary", "binary", "float64") else 1e-5
        limits = {"rtol": 1e-4, "atol": atol, "equal_nan": True} if found.dtype.kind == "f" else {}
        try:
            torch.testing.assert_close(tensor(found), wanted, **limits)
        except AssertionError as error:
            wrong.append(f"{formula}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)
