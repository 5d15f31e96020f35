"""What the tests of the Paddle operators share."""

import numpy as np

# The interpreter takes about a second a prefix, so it gets all of Paddle's outputs only on request.


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected)
