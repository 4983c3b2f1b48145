"""The operators of ``ai.onnx.ml``, each against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_support import Builder, assert_agrees

import tunebook

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
#: Thresholds and features come from the same few values, so that they often tie.
VALUES = [-np.inf, -1.0, 0.0, 0.5, 2.0, np.inf]


def numbers(g, count, low=-1.0, high=1.0):
    return g.rng.uniform(low, high, count).tolist()


def tying_rows(g, rows=60, dtype="float32"):
    return g.input(rows, 3, dtype=dtype, values=lambda s: g.rng.choice([*VALUES, np.nan], s))


def old_trees(g, kind, count, targets_of_leaf, low=-1.0, high=1.0):
    """Trees of 1 to 13 nodes. ``kind`` begins the names of the weights' attributes."""
    nodes, weights = [], []
    for tree in range(count):
        splits = (tree + 3) % 7
        for own in range(2 * splits + 1):
            mode, value = str(g.rng.choice(MODES)), float(g.rng.choice(VALUES))
            test = [mode, 2 * own + 1, 2 * own + 2] if own < splits else ["LEAF", 0, 0]
            nodes.append([5 * tree, own, *test, value, *g.rng.integers([3, 2]).tolist()])
            for target in targets_of_leaf() if own >= splits else ():
                weights.append([5 * tree, own, int(target), g.rng.uniform(low, high)])
    fields = "treeids nodeids modes truenodeids falsenodeids values featureids"
    names = [f"nodes_{field}" for field in (*fields.split(), "missing_value_tracks_true")]
    names += [f"{kind}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def test_tree_regressors_with_every_comparison_and_missing_values():
    g = Builder()
    x, outputs = tying_rows(g, "n"), []
    for aggregate, transform in ("SUM", "SOFTMAX"), ("AVERAGE", "LOGISTIC"), ("MIN", "NONE"):
        trees = old_trees(g, "target", 11, lambda: g.rng.permutation(4)[: g.rng.integers(2)])
        settings = {"aggregate_function": aggregate, "post_transform": transform, "n_targets": 4}
        outputs += [g.ml("TreeEnsembleRegressor", x, base_values=numbers(g, 4), **trees | settings)]
    sizes = [{"n": rows} for rows in (0, 1, 9, 700)]
    assert_agrees(g, outputs, dims={"n": (0, 1000)}, at=sizes)


def tree_classifier(g, x, labels, classes, low, bases, transform):
    high = 0.4 if low == 0 else 1.0
    trees = old_trees(g, "class", 3, lambda: classes or g.rng.integers(3, size=1), low, high)
    settings = {"classlabels_int64s": labels, "post_transform": transform, "outputs": 2}
    settings |= {"base_values": numbers(g, bases, 0, 0.1)} if bases else {}
    return g.ml("TreeEnsembleClassifier", x, **trees | settings)


def test_tree_classifiers_as_each_library_writes_them():
    g = Builder()
    x = tying_rows(g)
    forms = [
        ([4, 7], [0], 0, 0, "NONE"),  # a forest's probability
        ([4, 7], [0], -1, 1, "LOGISTIC"),  # a boosted margin
        ([4, 7], [0], 0, 0, "LOGISTIC"),
        ([4, 7], [0], -1, 2, "LOGISTIC"),
        ([4, 7], [0, 1], -1, 0, "SOFTMAX"),
        ([3, 5, 9], [0, 1, 2], -1, 3, "SOFTMAX"),
        ([3, 5, 9], None, -1, 0, "SOFTMAX_ZERO"),
    ]
    assert_agrees(g, [tree_classifier(g, x, *form) for form in forms])


def new_trees(g, x, dtype, children=(1, 2, 0), **settings):
    def tensor(values, dtype=dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    return g.ml(
        "TreeEnsemble",
        x,
        tree_roots=[0, 3],
        nodes_featureids=[0, 1, 2, 1],
        nodes_modes=tensor([1, 6, 2, 6], "uint8"),
        nodes_splits=tensor([0.5, 0, 0.5 + 1e-12, 0]),
        membership_values=tensor([-1, 40, 2, np.nan, 0, np.nan]),
        nodes_truenodeids=[children[0], children[2], 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[children[1], 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        nodes_missing_value_tracks_true=[1, 0, 1, 0],
        leaf_targetids=[0, 1, 0, 1, 1, 0],
        leaf_weights=tensor(numbers(g, 6, 0.1, 0.4)),
        n_targets=2,
        **settings,
    )


def test_the_newer_ensemble_with_sets_and_doubles():
    g = Builder(ml_opset=5)
    single = new_trees(g, tying_rows(g), "float32", aggregate_function=3, post_transform=2)
    assert_agrees(g, single, new_trees(g, tying_rows(g, dtype="float64"), "float64"))


@pytest.mark.parametrize(
    ("width", "children", "cause"),
    [
        (3, (0, 2, 0), "has a cycle"),
        (3, (1, 2, 9), "refers to a node"),
        (2, (1, 2, 0), "need 3 features"),
    ],
)
def test_a_broken_ensemble_is_refused(width, children, cause):
    g = Builder(ml_opset=5)
    with pytest.raises(tunebook.TunebookError, match=cause):
        tunebook.prepare(g.model(new_trees(g, g.input(5, width), "float32", children)))


def test_linear_models_with_every_transform():
    g = Builder()
    x, outputs = g.input(20, 4), []
    forms = [*((3, [3, 5, 9], transform) for transform in TRANSFORMS), (1, [4, 7], "LOGISTIC")]
    for count, labels, transform in forms:
        model = {"coefficients": numbers(g, 4 * count, -0.1, 0.1), "intercepts": [0.5] * count}
        model |= {"post_transform": transform}
        outputs += g.ml("LinearClassifier", x, classlabels_ints=labels, outputs=2, **model)
    outputs += [g.ml("LinearRegressor", g.input(3, 4, dtype="float32"), **model)]
    outputs += [g.ml("LinearRegressor", x, coefficients=numbers(g, 8), targets=2)]
    assert_agrees(g, outputs)


def test_support_vector_machines():
    g = Builder()
    x, outputs = g.input(20, 3), []
    for kernel, count, has_probabilities in ("RBF", 3, True), ("POLY", 2, False):
        pairs = count * (count - 1) // 2
        model = {"kernel_type": kernel, "kernel_params": [0.7, 0.1, 3.0], "rho": numbers(g, pairs)}
        model |= {"support_vectors": numbers(g, 6 * count), "vectors_per_class": [2] * count}
        model |= {"coefficients": numbers(g, 4 * pairs), "classlabels_ints": [3, 5, 9][:count]}
        if has_probabilities:
            model |= {"prob_a": numbers(g, pairs, -3, -1), "prob_b": numbers(g, pairs)}
        outputs += g.ml("SVMClassifier", x, outputs=2, **model)
    model = {"kernel_type": "SIGMOID", "kernel_params": [0.7, 0.1, 3.0], "rho": [0.1]}
    model |= {"support_vectors": numbers(g, 6), "coefficients": numbers(g, 2), "n_supports": 2}
    assert_agrees(g, outputs, g.ml("SVMRegressor", x, one_class=1, **model))


def test_preparing_features():
    g = Builder(ml_opset=4)
    x, odd = g.input(3, 3, values=[[1, -4, 2], [0, 0, 0], [-1, -2, -3]]), tying_rows(g, 8)
    ids = g.input(2, 3, dtype="int64", values=[[7, -1, 2**40], [0, 3, 8]], name="ids")
    keys = {"keys_floats": [2.0, np.nan, -1.0, 0.0], "values_int64s": [5, 6, 7, 8]}
    compiled = assert_agrees(
        g,
        [g.ml("Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2")],
        g.ml("Scaler", ids, offset=[1.0], scale=[2.0]),
        g.ml("Scaler", x, offset=numbers(g, 3), scale=numbers(g, 3)),
        g.ml("Imputer", odd, imputed_value_floats=[7.0, 8, 9], replaced_value_float=np.nan),
        g.ml("Imputer", ids, imputed_value_int64s=[5], replaced_value_int64=-1),
        g.ml("Binarizer", x, threshold=1.0),
        g.ml("ArrayFeatureExtractor", x, [[2], [0]]),
        g.ml("ArrayFeatureExtractor", [4, 7], g.indices(5, below=2)),
        g.ml("FeatureVectorizer", x, x, inputdimensions=[2, 4]),
        g.ml("OneHotEncoder", odd, cats_int64s=[0, 2, -1]),
        g.ml("OneHotEncoder", ids, cats_int64s=[8, 7, 3, 0, -1, 2**40], zeros=0),
        g.ml("LabelEncoder", odd, default_int64=-9, **keys),
        g.ml("LabelEncoder", ids, keys_int64s=[8, 2**40, 0], values_floats=[1.0, 2, 3]),
    )
    with pytest.raises(tunebook.TunebookError, match="unknown category"):
        compiled(g.feeds() | {"ids": np.full((2, 3), 5)})


def test_an_exported_classifier_passes_its_check_and_gives_its_map_as_an_array():
    g = Builder()
    model = {"coefficients": numbers(g, 8), "intercepts": [0.0, 0.0], "post_transform": "SOFTMAX"}
    x, names = g.input(5, 4), {"classlabels_strings": ["no", "yes"]}
    label, scores = g.ml("LinearClassifier", x, outputs=2, **model | names)
    exported = g.model(g.ml("ZipMap", scores, **names))
    floats = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, None))
    exported.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(floats))
    compiled = tunebook.compile(exported)
    assert (compiled.check.status, compiled.outputs[0].shape) == ("passed", (5, 2))
    with pytest.raises(tunebook.TunebookError, match="its class labels are strings"):
        tunebook.prepare(g.model(label))
