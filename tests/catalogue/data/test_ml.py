import numpy as np
import pytest
from onnx.numpy_helper import from_array

from opsreg import OpError, execute
from tests.moving import Draw, draws
from tests.onnx.support import one_node, run

DOMAIN = "ai.onnx.ml"


def test_feature_extractor_and_binarizer_match_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1), "float32", spread=4)
        indices = draw.indices(x.shape[-1], draw.shape(1, 2, least=1), negative=False)
        draw.compare("ArrayFeatureExtractor", x, indices, domain=DOMAIN, opset=1)
        draw.compare("Binarizer", x, domain=DOMAIN, opset=1, threshold=draw.between(-2, 2) / 4)


def test_label_encoder_matches_onnxruntime():
    kinds = {"strings": object, "int64s": "int64", "floats": "float32"}
    for draw in draws():
        source, target = draw.choice(*kinds), draw.choice(*kinds)
        keys = draw.rng.permutation(np.unique(draw.array([5], kinds[source], spread=4)))
        values = draw.array(keys.shape, kinds[target])
        table = {f"keys_{source}": keys.tolist(), f"values_{target}": values.tolist()}
        x = draw.array(draw.shape(), kinds[source], spread=4)
        draw.compare("LabelEncoder", x, domain=DOMAIN, opset=draw.choice(2, 4), **table)
        x = draw.array([6], "int64", object, spread=3)
        draw.compare("LabelEncoder", x, domain=DOMAIN, opset=1, classes_strings=["2", "-1", "0"])


def test_nan_is_a_key_and_the_last_key_counts():
    keys, x = np.float32([1, np.nan, 1, np.nan]), np.float32([-np.nan, 1, 0, np.inf])
    assert execute("label_encode", x, keys, np.arange(4), np.int64(-1)).tolist() == [3, 2, -1, -1]


def forest(draw, trees, targets):
    """Trees of three nodes and four leaves each."""
    nodes = 3 * trees
    modes = draw.rng.integers(0, 6, nodes).astype(np.uint8)
    modes[::3] = draw.choice(0, 6)
    sets = [[0, draw.choice(-1, 1), np.nan] for mode in modes if mode == 6]
    starts = [(3 * tree + 1, 4 * tree, 4 * tree + 2) for tree in range(trees)]
    return {
        "n_targets": targets,
        "tree_roots": list(range(0, nodes, 3)),
        "nodes_modes": from_array(modes),
        "nodes_featureids": draw.indices(3, [nodes], negative=False).tolist(),
        "nodes_splits": from_array(draw.array([nodes], "float32", spread=4)),
        "nodes_truenodeids": np.ravel(starts).tolist(),
        "nodes_falsenodeids": (np.ravel(starts) + 1).tolist(),
        "nodes_trueleafs": [0, 1, 1] * trees,
        "nodes_falseleafs": [0, 1, 1] * trees,
        "membership_values": from_array(np.float32(sets).ravel()) if sets else None,
        "leaf_targetids": draw.indices(targets, [4 * trees], negative=False).tolist(),
        "leaf_weights": from_array(draw.rng.normal(size=4 * trees).astype(np.float32)),
    }


def test_tree_ensemble_matches_onnxruntime():
    for draw in draws():
        draw.compare(
            "TreeEnsemble",
            draw.array([20, 3], "float32", spread=2) * 4,
            domain=DOMAIN,
            opset=5,
            aggregate_function=draw.between(0, 3),
            post_transform=draw.choice(0, 3),
            **forest(draw, trees=draw.between(1, 4), targets=draw.between(2, 3)),
        )


def test_transform_1_is_softmax_and_2_is_logistic():
    """ONNX Runtime has them the other way round."""
    x, tables = np.float32([[-1, 0, 1]]), forest(Draw(0), trees=4, targets=3)
    scores, softmax, logistic = (
        run(one_node("TreeEnsemble", x, domain=DOMAIN, opset=5, post_transform=code, **tables), x)[
            0
        ]
        for code in range(3)
    )
    np.testing.assert_allclose(softmax, np.exp(scores) / np.exp(scores).sum(), rtol=1e-5)
    np.testing.assert_allclose(logistic, 1 / (1 + np.exp(-scores)), rtol=1e-5)


STUMP = {
    "roots": [0],
    "features": [0],
    "tests": ["!="],
    "thresholds": [1.0],
    "if_true": [-1],
    "if_false": [-2],
    "leaf_targets": [0, 0],
    "leaf_weights": [0.975, 0.5],
}


def test_nan_takes_the_branch_that_is_set_for_it():
    x = np.array([[np.nan], [2.0]])
    assert execute("tree_ensemble", x, **STUMP).tolist() == [[0.5], [0.975]]
    assert execute("tree_ensemble", x, nan_is_true=[0], **STUMP).tolist() == [[0.975], [0.975]]


def test_membership_is_exact():
    """ONNX Runtime takes only whole numbers as members, and truncates the feature."""
    stump = {**STUMP, "tests": ["in"], "members": [0, 1.5], "member_nodes": [0, 0]}
    y = execute("tree_ensemble", [[0.0], [0.5], [1.0], [1.5]], **stump)
    assert y.ravel().tolist() == [0.975, 0.5, 0.5, 0.975]


def test_probit_is_the_normal_quantile():
    y = execute("tree_ensemble", [[1.0], [2.0]], transform="probit", **STUMP)
    np.testing.assert_allclose(y, [[0], [1.959963984540054]], rtol=1e-14)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"if_true": [0]}, "a cycle through node 0"),
        ({"if_false": [-3]}, "if_false: expected values from -2 to 0"),
        ({"features": [1]}, "features: expected values from 0 to 0"),
        ({"leaf_targets": [0, 1]}, "leaf_targets: expected values from 0 to 0"),
        ({"thresholds": []}, "thresholds: expected 1 values"),
        ({"tests": ["=>"]}, "got '=>'"),
    ],
)
def test_a_faulty_forest_is_refused(change, cause):
    with pytest.raises(OpError, match=cause):
        execute("tree_ensemble", [[1.0]], **{**STUMP, **change})
