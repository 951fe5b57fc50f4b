"""Products with indexed and sparse designs, and the host's sums over rows, against dense NumPy."""

import jax
import numpy as np
import pytest
from scipy import sparse, special

from jaxgibbs.kernels.gaussian.terms import AffineTerm, WeightedTerm, sum_quadratics
from jaxgibbs.linalg.dense import compute_whitening_matrix
from jaxgibbs.linalg.design import MixedDesign, sum_row_gradients
from jaxgibbs.linalg.sparse import SparseTile
from jaxgibbs.linalg.tiling import RowTiling


@pytest.mark.parametrize(("row_count", "tile_count"), [(50, 1), (12_288, 3), (10_007, 1)])
def test_the_tiled_gradient_matches_a_dense_product(row_count, tile_count):
    chain_count = 8
    effect_count = 30
    assert RowTiling.from_divisor(row_count, 4096).tile_count == tile_count
    rng = np.random.default_rng(0)
    indices = rng.integers(effect_count, size=(2, row_count))
    values, dense = rng.normal(size=(2, 2, row_count))
    design = MixedDesign(dense, None, rng.normal(size=row_count), list(indices), list(values))
    x, effects, weights = (rng.normal(size=(chain_count, size)) for size in (2, effect_count, row_count))

    def compute_gradients(*arguments):
        device_design = design.convert_for_device(store_products=False)
        return sum_row_gradients(
            lambda weights, eta: weights * jax.nn.sigmoid(eta), device_design, *arguments, is_elementwise=True
        )

    actual = np.hstack(jax.jit(jax.vmap(compute_gradients))(weights, x, effects))
    matrix = np.c_[dense.T, np.sum(np.eye(effect_count)[indices] * values[..., None], axis=0)]
    expected = weights * special.expit(np.c_[x, effects] @ matrix.T + design.base_predictor) @ matrix
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_sparse_tiles_multiply_from_both_sides():
    rng = np.random.default_rng(0)
    design = sparse.random_array((70, 9), density=0.2, rng=rng, format="csr")
    tiles = SparseTile.stack_tiles(design, RowTiling(4, 32))  # The last tile is empty.
    padded = np.r_[design.toarray(), np.zeros((58, 9))].reshape(4, 32, 9)
    x = rng.normal(size=(3, 9))
    rows = rng.normal(size=(3, 32))
    multiply = jax.jit(lambda tile: jax.vmap(lambda x, rows: (tile @ x, rows @ tile))(x, rows))
    for index, dense in enumerate(padded):
        actual = multiply(jax.tree.map(lambda leaf, index=index: leaf[index], tiles))
        np.testing.assert_allclose(np.hstack(actual), np.c_[x @ dense.T, rows @ dense], atol=1e-5)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("collinearity", [1.0, 1e-7])
def test_a_whitened_gram_matrix_is_accurate_for_nearly_collinear_columns(is_sparse, collinearity):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(3000, 130)) * (rng.random((3000, 130)) < (0.02 if is_sparse else 1))
    design[:, 0] = design[:, 1] + collinearity * design[:, 0]
    weights = rng.uniform(0.5, 2, len(design))
    basis = np.linalg.inv(np.linalg.qr(design * weights[:, None] ** 0.5).R)
    term = AffineTerm(None, design, np.zeros(len(design)), None, np.arange(len(design)), None, None)
    assert (term.sparse_design is not None) == is_sparse
    linear_term, precision = sum_quadratics([WeightedTerm(term, weights, weights)], basis)
    np.testing.assert_allclose(precision, np.eye(130), atol=1e-6)
    np.testing.assert_allclose(linear_term, weights @ (design @ basis), atol=1e-6)


@pytest.mark.parametrize("rank", [150, 149])
def test_a_large_precision_is_whitened_up_to_its_rank(rank):
    design = np.random.default_rng(0).normal(size=(rank, 150)) * np.geomspace(1e-4, 1e4, 150)
    whitened = design @ compute_whitening_matrix(design.T @ design)
    np.testing.assert_allclose(np.linalg.svd(whitened, compute_uv=False), 1, atol=1e-4)
