"""Errors cross processes whole."""

import copy
import pickle

import pytest

from opsreg import Mismatch, OpError


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
@pytest.mark.parametrize(
    "error", [OpError("no", op="elu", argument="x", constraint="dtype"), Mismatch("x", 1, 2)]
)
def test_a_copy_has_the_type_message_and_fields(error, clone):
    cloned = clone(error)
    assert (type(cloned), str(cloned), vars(cloned)) == (type(error), str(error), vars(error))
