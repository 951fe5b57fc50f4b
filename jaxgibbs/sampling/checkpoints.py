"""A directory from which a killed run resumes. docs/files.md describes its format.

It holds the outputs of each stage and the final state of its chains, but no tuning parameters. A resumed run reads the
saved stages instead of running them, and repeats the deterministic adaptation on their outputs.
"""

import io
import itertools
import json
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.kernels import Update
from jaxgibbs.model import Structure
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import files, identity
from jaxgibbs.sampling.chain_counts import MAX_CHAINS
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.stages import StageProgress
from jaxgibbs.sampling.sweep import ChainState, initialize_chain, run_sweep

_FORMAT_VERSION = 1
_HEADER_FILE = "jaxgibbs-run.json"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint directory. Only the leader process accesses it, and broadcasts what it reads."""

    directory: Path
    save_interval_seconds: float
    devices: Devices

    def read_chain_count(self) -> int | None:
        """Return the number of chains of the saved run, or None if there is no valid header."""
        with suppress(ValueError, KeyError, TypeError):  # `open_run` reports a corrupt header.
            chain_count = json.loads(self.read_file(_HEADER_FILE))["settings"]["chains"]
            return chain_count if chain_count in range(1, MAX_CHAINS + 1) else None
        return None

    def open_run(self, settings: Mapping[str, Any], plan: Plan, initial_values: Mapping[str, np.ndarray]) -> None:
        """Write the header of a new checkpoint, or check that an existing header describes this run.

        Args:
            settings: The options that determine the draws.
            plan: The plan of the run.
            initial_values: The initial values of one chain, at which the log-densities identify the model.

        Raises:
            ModelError: If the directory holds another run, unrelated files or a corrupt header.
        """
        structure = plan.structure
        header = {
            "format": _FORMAT_VERSION,
            "settings": {**settings, "sites": structure.shapes},
            "releases": [version(name) for name in ("jax", "numpyro", "jaxgibbs")],
            "digest": identity.hash_model(structure) + _hash_user_updates(plan.user_updates, initial_values),
            "start": {site: x.tolist() for site, x in initial_values.items()},
        }
        if not (content := self.read_file(_HEADER_FILE)):
            is_in_use = self.directory.is_file() or any(self.directory.glob("[!.]*"))
            if self.devices.broadcast_from_leader(is_in_use):
                raise ModelError(
                    f"{self.directory} holds something other than a checkpoint. "
                    "Set checkpoint to a new or empty directory."
                )
            header["densities"] = identity.compute_density_sums(structure, initial_values, structure.deterministics)
            return self.write_file(_HEADER_FILE, json.dumps(header).encode())
        try:
            mismatch = _describe_mismatch(json.loads(content), json.loads(json.dumps(header)), structure)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.make_corruption_error(_HEADER_FILE, error) from error
        if mismatch:
            raise ModelError(
                f"{self.directory} holds a run with {mismatch}. "
                "Repeat the original call, or set checkpoint to another directory."
            )

    def read_file(self, name: str) -> bytes:
        """Return the content of a file, which is empty if the file does not exist."""
        path = self.directory / name
        return self.devices.broadcast_bytes(path.read_bytes() if self.devices.is_leader and path.is_file() else b"")

    def write_file(self, name: str, content: bytes | memoryview) -> None:
        if self.devices.is_leader:
            with files.replace_atomically(self.directory / name, create_parents=True) as path:
                path.write_bytes(content)

    def make_corruption_error(self, name: str, cause: Exception) -> ModelError:
        return ModelError(f"{self.directory / name} is corrupt or missing ({describe_failure(cause)}).")


def _hash_user_updates(updates: Sequence[Update], initial_values: Mapping[str, np.ndarray]) -> str:
    """Hash the traced sweep of the user-defined updates, which may be the only definition of the target."""
    trace_sweep = jax.make_jaxpr(lambda *arguments: run_sweep(updates, initialize_chain(updates, *arguments)))
    jaxpr = trace_sweep(np.zeros(2, np.uint32), dict(initial_values))
    return identity.hash_arrays([identity.to_stable_text(jaxpr), *jaxpr.consts])


def _describe_mismatch(saved: Mapping[str, Any], current: Mapping[str, Any], structure: Structure) -> str | None:
    """Describe the first difference between two headers, or return None if they describe the same run."""
    if saved["format"] != _FORMAT_VERSION:
        return f"the format {saved['format']}, from a later release"
    for name, value in saved["settings"].items():
        if current["settings"][name] != value:
            return "another seed" if name == "seed" else f"{name} = {value}, not {current['settings'][name]}"
    initial_values = {
        site: np.array(x, structure.latents[site].value.dtype).reshape(structure.shapes[site])
        for site, x in saved["start"].items()
    }
    densities = identity.compute_density_sums(structure, initial_values, structure.deterministics)
    if factor_name := identity.find_changed_factor(saved["densities"], densities):
        return f"another model or other data for {factor_name}"
    if saved["releases"] == current["releases"] and saved["digest"] != current["digest"]:
        return "another model, other data or other updates"
    return None


@dataclass
class StageFiles:
    """The files of one stage, as a `StageStore`.

    `NAME.npz` holds the progress. The outputs are in parts named `NAME.START-STOP.npz`. Each part is written once,
    before `NAME.npz` refers to it.
    """

    checkpoint: Checkpoint
    name: str
    initial_chains: ChainSet
    is_warmup: bool = False
    part_boundaries: list[int] = field(default_factory=lambda: [0])  # as draw indices
    last_save_time: float = field(default_factory=time.monotonic)

    @cached_property
    def _tuning_digest(self) -> str:
        """Identifies the tuning, which sets the coordinates of the states and may differ by machine or release."""
        return identity.hash_arrays(jax.tree.leaves(self.initial_chains.updates))

    def restore_progress(self, initial: StageProgress, buffer: Any, max_draw_count: int) -> StageProgress:
        """Return the saved progress and copy its outputs to `buffer`.

        If the tuning or the layout of the states has changed, a sampling stage continues from its saved values with
        new states. A warm-up stage then starts again, as it does if the layout of its histories has changed.
        """
        if not (saved := self._read_arrays(self.name, is_required=False)):
            return initial
        chains = initial.chains
        template = chains.gather_state()
        has_same_layout = _get_shapes(_get_leaves(saved, "state")) == _get_shapes(template.states)
        are_states_valid = has_same_layout and str(saved["tuning"]) == self._tuning_digest
        if self.is_warmup and not are_states_valid:
            return initial
        boundaries = saved["ends"].tolist()
        if boundaries[-1] > max_draw_count:
            raise ModelError(
                f"{self.checkpoint.directory} holds more draws than this call requests "
                f"({boundaries[-1]:,} > {max_draw_count:,}). Increase draws."
            )
        for start, stop in itertools.pairwise(boundaries):
            sources = _get_leaves(self._read_arrays(f"{self.name}.{start}-{stop}"), "kept")
            targets = [x[:, start:stop] for x in jax.tree.leaves(buffer)]
            if self.is_warmup and _get_shapes(sources) != _get_shapes(targets):
                return initial
            for target, source in zip(targets, sources, strict=True):
                target[...] = source
        self.part_boundaries = boundaries

        def restore_tree(tree: Any, prefix: str) -> Any:
            return jax.tree.unflatten(jax.tree.structure(tree), _get_leaves(saved, prefix))

        key_data: Any = saved["words"]
        values = restore_tree(template.values, "value")
        if are_states_valid:
            chains = chains.replace_state(ChainState(key_data, values, restore_tree(template.states, "state")))
        else:
            chains = chains.reinitialize_states(chains.updates, values, key_data)
        fields = restore_tree(dict(initial.statistics), "stream")
        statistics = {site: RunningStatistics.from_arrays(fields[site]) for site in initial.statistics}
        return StageProgress(chains, boundaries[-1], statistics)

    def save_progress(self, progress: StageProgress, buffer: Any, *, force: bool) -> None:
        """Save the progress and the new outputs, if the save interval has elapsed or `force` is set."""
        chains, stop, statistics = progress
        start = self.part_boundaries[-1]
        elapsed_seconds = time.monotonic() - self.last_save_time
        is_due = force or chains.devices.broadcast_from_leader(elapsed_seconds) >= self.checkpoint.save_interval_seconds
        if not is_due or start == stop:
            return
        if part := _name_leaves(jax.tree.map(lambda x: x[:, start:stop], buffer), "kept"):
            self._write_arrays(f"{self.name}.{start}-{stop}", part)
        boundaries = [*self.part_boundaries, stop] if part else [stop]
        key_data, values, states = chains.gather_state()
        arrays = (
            _name_leaves(values, "value") | _name_leaves(states, "state") | _name_leaves(dict(statistics), "stream")
        )
        self._write_arrays(self.name, arrays | {"words": key_data, "ends": boundaries, "tuning": self._tuning_digest})
        self.part_boundaries = boundaries
        self.last_save_time = time.monotonic()

    def _read_arrays(self, stem: str, *, is_required: bool = True) -> dict[str, np.ndarray]:
        content = self.checkpoint.read_file(f"{stem}.npz")
        try:
            return dict(np.load(io.BytesIO(content))) if content or is_required else {}
        except (zipfile.BadZipFile, ValueError, EOFError, OSError) as error:
            raise self.checkpoint.make_corruption_error(f"{stem}.npz", error) from error

    def _write_arrays(self, stem: str, arrays: Mapping[str, Any]) -> None:
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        self.checkpoint.write_file(f"{stem}.npz", content.getbuffer())


def _name_leaves(tree: Any, prefix: str) -> dict[str, np.ndarray]:
    return {f"{prefix}{index}": x for index, x in enumerate(jax.tree.leaves(tree))}


def _get_leaves(arrays: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    """Return the arrays that `_name_leaves` named with `prefix`, in order."""
    return [x for name, x in arrays.items() if name.rstrip("0123456789") == prefix]


def _get_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(tree)]
