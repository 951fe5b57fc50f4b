"""Checking that a model and its data are those that produced a saved file or a checkpoint."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgibbs import families
from jaxgibbs.compiler import use_cpu_device
from jaxgibbs.graph.nodes import find_all_ancestors
from jaxgibbs.graph.program import build_program, evaluate_constant, run_program
from jaxgibbs.model import Structure

DensitySums = Mapping[str, tuple[float, float]]  # for each site, a sum and the sum of its terms' magnitudes
Fingerprints = Mapping[str, Mapping[str, list[float]]]  # for each observed site, block sums by "log_density" and "data"

# A fingerprint sums blocks of rows. Saved files depend on these two values.
_MIN_BLOCK_SIZE = 256
_MAX_BLOCK_COUNT = 256
_FLOAT32_ULPS = 4e-7  # a relative change of a few units in the last place

# Tolerances for rounding error. The relative ones multiply a sum of magnitudes, or the norm of a block.
_DENSITY_ABSOLUTE_TOLERANCE = 1e-3
_DENSITY_SUM_RELATIVE_TOLERANCE = 3e-5
_DENSITY_BLOCK_RELATIVE_TOLERANCE = 1e-4
_FLOAT_DATA_RELATIVE_TOLERANCE = 1e-6
_INTEGER_DATA_RELATIVE_TOLERANCE = 1e-12


@use_cpu_device()
def compute_density_sums(
    structure: Structure, values: Mapping[str, np.ndarray], deterministic_sites: Iterable[str] = ()
) -> DensitySums:
    """Return the sum and the sum of magnitudes of each factor's log-density, and of each of `deterministic_sites`.

    Unlike a hash, these sums can be compared across releases and machines.
    """
    nodes = {name: families.analyze_factor(factor).log_density for name, factor in structure.factors.items()}
    nodes |= {name: structure.deterministics[name] for name in deterministic_sites}
    terms = jax.device_get(run_program(build_program(nodes), values))
    return {name: (float(np.sum(x, dtype=float)), float(np.abs(x).sum(dtype=float))) for name, x in terms.items()}


def find_changed_factor(saved: DensitySums, current: DensitySums) -> str | None:
    """Return the name of a site whose sum differs from the saved one by more than rounding error, or None."""
    for name, (total, magnitude_sum) in saved.items():
        tolerance = _compute_tolerance(magnitude_sum)
        if name not in current or not np.isclose(current[name][0], total, rtol=0, atol=tolerance, equal_nan=True):
            return name
    return None


def compute_fingerprints(structure: Structure, values: Mapping[str, np.ndarray]) -> Fingerprints:
    """Return, for each observed site, weighted block sums of its log-density at `values` and of its data.

    A sum over all rows hides a change to a few of them in its rounding error. A block's sum does not.
    """
    terms = _evaluate_terms(structure, values)
    return {
        name: {part: _sum_blocks(x).tolist() for part, x in _get_parts(structure, terms, name).items()}
        for name, factor in structure.factors.items()
        if factor.is_observed
    }


def find_changed_site(
    structure: Structure, values: Mapping[str, np.ndarray], densities: DensitySums, fingerprints: Fingerprints | None
) -> str | None:
    """Return the name of a site that differs from the saved one by more than rounding explains, or None.

    Args:
        structure: The model to check.
        values: The draw at which the file's densities were evaluated.
        densities: The saved result of `compute_density_sums`.
        fingerprints: The saved result of `compute_fingerprints`. None for files of formats 1 and 2.
    """
    terms = _evaluate_terms(structure, values)
    if fingerprints is None:
        # Those formats may hold NumPyro's own densities, which have large rounding errors at large counts.
        other_terms = _evaluate_terms(structure, values, use_numpyro=True)
    else:
        perturbed = {name: x * (1 + _FLOAT32_ULPS) if x.dtype.kind == "f" else x for name, x in values.items()}
        other_terms = _evaluate_terms(structure, perturbed)
    with np.errstate(invalid="ignore"):
        errors = {name: _zero_nonfinite(np.abs(x - other_terms[name])) for name, x in terms.items()}
    for name, (total, magnitude_sum) in densities.items():
        if name not in terms:
            return name
        tolerance = _compute_tolerance(magnitude_sum) + 2 * errors[name].sum(dtype=float)
        if not np.isclose(terms[name].sum(dtype=float), total, rtol=0, atol=tolerance, equal_nan=True):
            return name
    for name, saved_parts in (fingerprints or {}).items():
        parts = _get_parts(structure, terms, name)
        for part in saved_parts.keys() & parts.keys():
            norms = _compute_block_norms(parts[part])
            if part == "data":
                is_integer = parts[part].dtype.kind in "biu"
                tolerances = norms * (
                    _INTEGER_DATA_RELATIVE_TOLERANCE if is_integer else _FLOAT_DATA_RELATIVE_TOLERANCE
                )
            else:
                tolerances = _DENSITY_ABSOLUTE_TOLERANCE + _DENSITY_BLOCK_RELATIVE_TOLERANCE * norms
                tolerances += 8 * _compute_block_norms(errors[name])
            sums = _sum_blocks(parts[part])
            if len(sums) != len(saved_parts[part]) or np.any(np.abs(sums - saved_parts[part]) > tolerances):
                return name
    if fingerprints is not None:
        return next((name for name, x in structure.factors.items() if x.is_observed and name not in fingerprints), None)
    return None


@use_cpu_device()
def _evaluate_terms(
    structure: Structure, values: Mapping[str, np.ndarray], *, use_numpyro: bool = False
) -> dict[str, np.ndarray]:
    sources = {
        name: factor if use_numpyro else families.analyze_factor(factor) for name, factor in structure.factors.items()
    }
    return jax.device_get(run_program(build_program({name: x.log_density for name, x in sources.items()}), values))


def _get_parts(structure: Structure, terms: Mapping[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    factor = structure.factors[name]
    if factor.value.inputs or factor.mask.inputs:
        return {"log_density": terms[name]}
    data = evaluate_constant(factor.value)
    mask = np.broadcast_to(evaluate_constant(factor.mask), factor.batch_shape)
    if data.shape[: mask.ndim] == mask.shape and not mask.all():
        data = data[mask]
    return {"log_density": terms[name], "data": data}


def _zero_nonfinite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(array, float).ravel(), posinf=0, neginf=0)


def _split_blocks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, np.clip(array.size // _MIN_BLOCK_SIZE, 1, _MAX_BLOCK_COUNT))


def _sum_blocks(array: np.ndarray) -> np.ndarray:
    """Return a weighted sum of each block of the flattened array.

    The weights have magnitudes in [1, 2) and pseudo-random signs, so that two changes do not cancel. They are part of
    the file format, and so come from a fixed hash of the index and not from NumPy's generators.
    """
    hashes = np.arange(1, np.size(array) + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0x85EBCA77)
    weights = (1 + hashes / 2**32) * np.where(hashes & 2**16, 1, -1)
    return np.array([block.sum() for block in _split_blocks(weights * _zero_nonfinite(array))])


def _compute_block_norms(array: np.ndarray) -> np.ndarray:
    return np.array([np.linalg.norm(block) for block in _split_blocks(_zero_nonfinite(array))])


def _compute_tolerance(magnitude_sum: float) -> float:
    return _DENSITY_ABSOLUTE_TOLERANCE + _DENSITY_SUM_RELATIVE_TOLERANCE * np.nan_to_num(magnitude_sum)


def hash_arrays(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 hash of the shapes and the bytes of arrays, scalars or PRNG keys."""
    digest = hashlib.sha256()
    for x in arrays:
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = np.ascontiguousarray(jax.random.key_data(x) if is_key else x)
        digest.update(str(array.shape).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def hash_model(structure: Structure) -> str:
    """Return a hash of every operation and constant of the model. It may change with the version of JAX or NumPyro."""
    nodes = find_all_ancestors(
        [*(x.log_density for x in structure.factors.values()), *structure.deterministics.values()]
    )
    indices = {node: index for index, node in enumerate(nodes)}
    operations = [
        (x.operation.primitive, x.params, [indices[operand] for operand in x.operands]) for x in nodes if x.operation
    ]
    return hash_arrays([to_stable_text(operations), *(x.value for x in nodes if not x.operation and not x.inputs)])


def to_stable_text(description: object) -> np.ndarray:
    """Return `str(description)` as an array, without the addresses and paths that differ between processes."""
    return np.array(re.sub(r" at [^\s>,]+|0x[0-9a-f]+", "", str(description)))
