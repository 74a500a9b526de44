import numpy as np
import pytest

from opsreg import OpError, execute
from tests.moving import draws, ints


def test_pixel_blocks_match_onnxruntime():
    for draw in draws():
        (n, c, h, w), b = draw.shape(4, 4, least=1), draw.between(1, 3)
        opset, mode = draw.choice((7, None), (11, "CRD"), (13, "DCR"))
        x = draw.array([n, c * b * b, h, w], "float32")
        draw.compare("DepthToSpace", x, opset=opset, blocksize=b, mode=mode)
        draw.compare("SpaceToDepth", x.reshape(n, c, h * b, w * b), opset=opset, blocksize=b)


def test_space_to_depth_undoes_a_pixel_shuffle():
    x, options = np.arange(48).reshape(1, 8, 2, 3), {"block_size": 2, "mode": "CRD"}
    shuffled = execute("depth_to_space", x, **options)
    np.testing.assert_array_equal(execute("space_to_depth", shuffled, **options), x)


def test_reverse_sequence_matches_onnxruntime():
    for draw in draws():
        x, time = draw.anything(draw.shape(2, least=1)), draw.between(0, 1)
        lengths = draw.rng.integers(0, x.shape[time] + 1, x.shape[1 - time])
        draw.compare("ReverseSequence", x, lengths, opset=10, time_axis=time, batch_axis=1 - time)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_sequence_is_refused(length):
    with pytest.raises(OpError, match=f"lengths: expected values from 0 to 3, got {length}"):
        execute("reverse_sequence", np.ones((3, 1)), [length])


def test_trilu_matches_onnxruntime():
    for draw in draws():
        k = draw.choice(None, ints(draw.between(-6, 6)))
        draw.compare("Trilu", draw.array(draw.shape(2)), k, opset=14, upper=draw.between(0, 1))


def test_trilu_clears_infinities_and_takes_any_diagonal():
    x = np.full((2, 2), np.inf)
    assert execute("trilu", x).tolist() == [[np.inf, np.inf], [0, np.inf]]
    assert not execute("trilu", x, 2**63 - 1).any()
