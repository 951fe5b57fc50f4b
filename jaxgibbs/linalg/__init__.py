"""Linear algebra for Gaussian conditionals: designs, row tiling, solvers and the draw. It does not import NumPyro."""
