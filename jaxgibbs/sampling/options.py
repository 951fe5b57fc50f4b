"""The options of `sample`, and their validation."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

import jax

from jaxgibbs.errors import ModelError, validate_integer
from jaxgibbs.posterior.files import PathLike
from jaxgibbs.sampling.chain_counts import MAX_CHAINS
from jaxgibbs.sampling.devices import ShardMode

SiteNames = Sequence[str] | str | None
Moves = Literal["auto", "gibbs"]

_MAX_THIN = 10**6
_MIN_MEMORY_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `sample`, which documents them. An invalid value raises ModelError."""

    chains: int | None = None
    warmup: int | None = None
    draws: int | None = None
    moves: Moves = "auto"
    progress: bool = True
    thin: int = 1
    keep: SiteNames = None
    summarise: SiteNames = None
    checkpoint: PathLike | None = None
    checkpoint_every: float = 60
    devices: Sequence[jax.Device] | None = None
    shard: ShardMode = "auto"
    memory: float | None = None

    def __post_init__(self) -> None:
        for name, minimum in ("chains", 1), ("warmup", 0), ("draws", 1), ("thin", 1):
            validate_integer(name, getattr(self, name), minimum, allow_none=name != "thin")
        for name, maximum in ("chains", MAX_CHAINS), ("thin", _MAX_THIN):
            if (value := getattr(self, name) or 0) > maximum:
                raise ModelError(f"{name} is {value:,}, but the limit is {maximum:,}.")
        for name, choices in ("moves", get_args(Moves)), ("shard", get_args(ShardMode)):
            if (value := getattr(self, name)) not in choices:
                alternatives = " or ".join(f'"{choice}"' for choice in choices)
                raise ModelError(f"{name} must be {alternatives}, not {value!r}.")
        if self.memory is not None and not _is_finite_number(self.memory, minimum=_MIN_MEMORY_BYTES):
            raise ModelError(f"memory must be a number of bytes, at least {_MIN_MEMORY_BYTES:,}, not {self.memory!r}.")
        if not _is_finite_number(self.checkpoint_every, minimum=0):
            raise ModelError(f"checkpoint_every must be a number of seconds, not {self.checkpoint_every!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise ModelError(f"checkpoint must be the path of a directory, not {self.checkpoint!r}.")
        if self.devices is not None and not _is_device_list(self.devices):
            raise ModelError(
                f"devices must be a list of distinct devices, such as jax.devices()[:2], not {self.devices!r}."
            )


def parse_site_names(option_name: str, value: SiteNames, model_sites: Collection[str]) -> list[str]:
    """Return the sites that an option names, or raise ModelError if one is not in `model_sites`."""
    if not isinstance(value, Sequence | set):
        raise ModelError(f"{option_name} must be a list of sites, not {value!r}.")
    names = [value] if isinstance(value, str) else list(value)
    if unknown := [name for name in names if name not in model_sites]:
        raise ModelError(f"{option_name} names {unknown[0]}, but the model's sites are {', '.join(model_sites)}.")
    return names


def _is_finite_number(value: object, *, minimum: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and minimum <= float(value) < math.inf


def _is_device_list(value: object) -> bool:
    return (
        isinstance(value, Sequence)
        and all(isinstance(device, jax.Device) for device in value)
        and 0 < len(value) == len(set(value))
    )
