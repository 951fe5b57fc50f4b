"""Proving that separated chains differ only by a permutation of components, or by a sign.

Transformations that map one chain onto another are proposed from the draws. One counts as a symmetry only if the
log-density is invariant under it, by evaluation.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxgibbs.modes.density import Arrays, BatchedDensity

_MAX_COMPONENT_COUNT = 12  # A longer axis is not permuted.
_MAX_EXCHANGED_SITES = 5  # Every permutation of this many sites is tried.
_MAX_COMPARED_CHAINS = 8
_MAX_COMBINATIONS = 128  # of transforms, for each pair of chains
_EVALUATED_DRAW_COUNT = 4  # at which invariance is checked
_MAX_MISMATCH = 2.0  # between a transformed chain and its target, in widths of two standard deviations
# A log-density counts as invariant within these tolerances.
_ABSOLUTE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 3e-6


class Symmetry(NamedTuple):
    """A transformation under which the density is invariant, and the sites that it changes."""

    is_permutation: bool
    changes_sign: bool
    sites: list[str]

    def describe_cause(self, article: str = "The") -> str:
        if self.is_permutation:
            cause = f"label switching: the chains disagree on which component of {self.sites[0]} is which"
            cause += ", and on a sign" * self.changes_sign
        else:
            cause = f"sign switching: the chains agree on {' and '.join(self.sites)} up to a sign"
        return f"{article} cause is {cause}."

    def describe_remedy(self) -> str:
        if self.is_permutation and self.changes_sign:
            return "Order the components, as with OrderedTransform, and constrain the sign."
        if self.is_permutation:
            return "Order the components, as with OrderedTransform, or summarize what does not depend on their order."
        return "Make one element positive."


class _Transform(NamedTuple):
    """A candidate symmetry. `map_values` takes all sites as [draw, ...], and returns those that it covers."""

    map_values: Callable[[Mapping[str, np.ndarray]], Arrays]
    is_permutation: bool = False
    changes_sign: bool = False


class _Action(NamedTuple):
    """A signed permutation of the components along one axis."""

    order: tuple[int, ...]
    signs: tuple[int, ...]


def _fit_actions(source: np.ndarray, target: np.ndarray) -> Iterator[_Action]:
    """Yield the permutation, without and with signs, that best maps one mean to another along each short axis."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    source, target = (np.nan_to_num(x).clip(-1e100, 1e100) for x in (source, target))
    for axis, length in enumerate(source.shape):
        if 1 < length <= _MAX_COMPONENT_COUNT:
            sources, targets = (np.moveaxis(x, axis, 0).reshape(length, -1) for x in (source, target))
            products = targets @ sources.T
            for is_signed in False, True:
                rows, order = linear_sum_assignment(np.abs(products) if is_signed else products, maximize=True)
                signs = np.where(is_signed & (products[rows, order] < 0), -1, 1)
                yield _Action(tuple(order), tuple(signs))


def _list_site_transforms(site: str, shape: tuple[int, ...], is_real: bool, actions: set[_Action]) -> list[_Transform]:
    def build_permutation(axes: tuple[int, ...], order: tuple[int, ...], signs: tuple[int, ...]) -> _Transform:
        def map_values(values: Mapping[str, np.ndarray]) -> Arrays:
            x = values[site]
            for axis in axes:
                permuted: np.ndarray = np.moveaxis(x, axis + 1, -1)[..., order]
                x = np.moveaxis(permuted * np.array(signs, x.dtype), -1, axis + 1)
            return {site: x}

        return _Transform(map_values, list(order) != sorted(order), min(signs) < 0)

    transforms = [_Transform(lambda values: {site: values[site]})]
    transforms.append(_Transform(lambda values: {site: -values[site]}, changes_sign=True))
    if not is_real:
        transforms.append(_Transform(lambda values: {site: 1 - values[site]}))
    for order, signs in sorted(actions | {action._replace(signs=(1,) * len(action.order)) for action in actions}):
        axes = [axis for axis, length in enumerate(shape) if length == len(order)]
        if list(order) != sorted(order) or min(signs) < 0:
            transforms += [
                build_permutation(x, order, signs)
                for axis_count in (1, 2)
                for x in itertools.combinations(axes, axis_count)
            ]
    return transforms


def _list_exchanges(sites: list[str]) -> list[_Transform]:
    """Return the permutations of sites that have one shape and one kind of prior, in case each is a component."""

    def build_exchange(order: tuple[str, ...]) -> _Transform:
        return _Transform(lambda values: {site: values[other] for site, other in zip(sites, order, strict=True)}, True)

    return [build_exchange(order) for order in itertools.permutations(sites) if list(order) != sites]


def _compute_mismatch(transform: _Transform, source: Arrays, target: Arrays) -> float:
    """Return the largest distance, in widths, from the transformed `source` to `target`. See `_summarize_draws`."""
    mismatch = 0.0
    for site, x in transform.map_values(source).items():
        widths = np.minimum(np.abs(x[1] - x[0]), target[site][1] - target[site][0])
        distances = np.abs(x.mean(0) - target[site].mean(0)) / (widths + 1e-30)
        mismatch = max(mismatch, float(distances.max(initial=0)))
    return mismatch


def _propose_transforms(density: BatchedDensity, source: Arrays, target: Arrays) -> Iterator[tuple[_Transform, ...]]:
    """Yield combinations of transforms, covering all the sites, that map `source` close to `target`."""
    actions = {x for site in source for x in _fit_actions(source[site].mean(0), target[site].mean(0))}

    def select_close(transforms: list[_Transform]) -> list[_Transform]:
        mismatches = [_compute_mismatch(transform, source, target) for transform in transforms]
        return [
            transforms[index] for index in np.argsort(mismatches, kind="stable") if mismatches[index] < _MAX_MISMATCH
        ]

    groups = defaultdict(list)
    for site, x in source.items():
        groups[density.plan.reduced_structure.factors[site].distribution_type, x.shape].append(site)
    options = []
    for (_, shape), sites in groups.items():
        is_real = density.latents[sites[0]].is_real
        separate = itertools.product(
            *(select_close(_list_site_transforms(x, shape[1:], is_real, actions)) for x in sites)
        )
        exchanges = select_close(_list_exchanges(sites)) if len(sites) <= _MAX_EXCHANGED_SITES else []
        options.append([*((exchange,) for exchange in exchanges), *itertools.islice(separate, _MAX_COMBINATIONS)])
    for combination in itertools.islice(itertools.product(*options), _MAX_COMBINATIONS):
        yield tuple(itertools.chain(*combination))


def _find_symmetry(density: BatchedDensity, draws: Arrays, source: Arrays, target: Arrays) -> Symmetry | None:
    """Return a symmetry that maps `source` to `target`, verified at `draws`, which come from the source chain."""
    proposals = list(_propose_transforms(density, source, target))
    if not proposals:
        return None
    images = [draws | {site: x for part in parts for site, x in part.map_values(draws).items()} for parts in proposals]
    points = {site: np.concatenate([image[site] for image in [draws, *images]]) for site in draws}
    evaluation = density.evaluate_positions(density.unconstrain_values(points), points)
    original, *transformed = evaluation.log_density.reshape(len(images) + 1, -1)
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * (np.abs(original) + density.row_count)
    for parts, image, log_densities in zip(proposals, images, transformed, strict=True):
        changes = {
            site: np.abs(image[site] - draws[site]).max(initial=0)
            / (np.ptp(draws[site], axis=0).max(initial=0) + 1e-30)
            for site in source
        }
        sites = [site for site in source if changes[site] > 0]
        if sites and np.all(np.abs(log_densities - original) < tolerance):
            is_permutation = any(part.is_permutation for part in parts)
            sites = sorted(sites, key=lambda site: -changes[site]) if is_permutation else sites
            return Symmetry(is_permutation, any(part.changes_sign for part in parts), sites)
    return None


def _combine_symmetries(first: Symmetry | None, second: Symmetry | None) -> Symmetry | None:
    if first is None or second is None:
        return first or second
    sites = first.sites if first.is_permutation or not second.is_permutation else second.sites
    return Symmetry(first.is_permutation or second.is_permutation, first.changes_sign or second.changes_sign, sites)


def _summarize_draws(draws: np.ndarray) -> np.ndarray:
    """Return the quantiles one standard deviation of a normal on either side of the median, as two draws."""
    return np.quantile(draws.astype(float), [0.16, 0.84], axis=0)


@np.errstate(all="ignore")
def classify_chains(
    density: BatchedDensity, draws: Mapping[str, np.ndarray]
) -> tuple[Symmetry | None, list[list[int]]]:
    """Group chains that a symmetry of the density maps to each other.

    Args:
        density: The posterior.
        draws: Each of its sites as [chain, draw, ...], with one chain from each separate region.

    Returns:
        What those symmetries change, if there is any, and the chains of each group.
    """
    chains = [{site: draws[site][index] for site in density.sites} for index in range(len(draws[density.sites[0]]))]
    summaries = [{site: _summarize_draws(chain[site]) for site in density.continuous} for chain in chains]
    combined_symmetry = None
    classes: list[list[int]] = []
    for index, chain in enumerate(chains):
        if combined_symmetry is None and index == _MAX_COMPARED_CHAINS:
            return None, [[other] for other in range(len(chains))]
        few_draws = {site: x[:: len(x) // _EVALUATED_DRAW_COUNT] for site, x in chain.items()}
        for members in classes[:_MAX_COMPARED_CHAINS]:
            source = summaries[index]
            target = summaries[members[0]]
            is_close = _compute_mismatch(_Transform(dict), source, target) < _MAX_MISMATCH
            symmetry = None if is_close else _find_symmetry(density, few_draws, source, target)
            if is_close or symmetry:
                combined_symmetry = _combine_symmetries(combined_symmetry, symmetry)
                members.append(index)
                break
        else:
            classes.append([index])
    return combined_symmetry, classes
