"""A traced JAX function as a flat computation graph, and static analyses of that graph. Independent of NumPyro."""
