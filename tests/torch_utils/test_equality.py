import numpy as np
import pytest

from composer_ft.torch_utils.equality import first_difference


@pytest.mark.parametrize("kind", [float, np.float16, np.float32, np.float64])
def test_numbers_are_compared_by_their_bits(kind):
    assert first_difference([kind("nan")], [kind("nan")]) is None
    assert first_difference([kind(0.0)], [kind(-0.0)]) is not None
