import numpy as np
import pytest

from jaxinfer.layers.sharding import Partition, shard_heads
from jaxinfer.quant import Affine
from jaxinfer.quant.pieces import Piece, divisible, take
from tests.support.matrices import FORMATS, random_matrix


@pytest.mark.parametrize("format", [*FORMATS, Affine(4, 768)], ids=lambda format: format.name)
def test_a_piece_has_the_same_values_and_its_padding_is_zero(format):
    matrix, _ = random_matrix(format, (9, 768), 0)
    values = np.pad(matrix.decode(), [(0, 1), (0, 1)])
    block = divisible(format).block
    scattered = Partition(768 // block, np.array([[2, -1, 0]])).times(block).held[0]
    for columns in (scattered, *Partition.even(768, 4, max(block, 256)).held[2:]):
        for rows in map(np.array, ([7, -1, 2], [3, 4], [-1])):
            piece = take(matrix, Piece(rows, columns))
            assert {n: p.shape for n, p in piece.parts.items()} == {
                n: p.shape for n, p in piece.format.parts(piece.shape).items()
            }
            np.testing.assert_array_equal(piece.decode(), values[rows][:, columns])


@pytest.mark.parametrize("tp", range(2, 10))
@pytest.mark.parametrize(("heads", "keys"), [(9, 3), (64, 8), (14, 2), (5, 1), (6, 6)])
def test_each_head_is_on_one_rank_beside_its_keys(heads, keys, tp):
    own, its_keys = shard_heads(tp, 1, heads, keys)
    assert sorted(own.held[own.held >= 0]) == list(range(heads))
    beside = its_keys.held.repeat(own.size // its_keys.size, axis=1)
    assert ((own.held < 0) | (own.held // (heads // keys) == beside)).all()
