"""A fixed number of draws, such as one round of warm-up, that can be interrupted, saved and resumed."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax

from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.kernels.base import Values
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.collectors import Selector, select_sites
from jaxgibbs.sampling.progress import ProgressCallback
from jaxgibbs.sampling.segments import Segment, run_segments

_MAX_PENDING_BYTES = 2**26  # of the draws that are buffered until they are added to the running statistics


class StageProgress(NamedTuple):
    chains: ChainSet
    draw_count: int  # completed in each chain
    statistics: Mapping[str, RunningStatistics]


class StageResult(NamedTuple):
    chains: ChainSet
    outputs: Any  # the result of the stage's selector, as [chain, draw, ...]


class StageStore(Protocol):
    """Persistent storage for the progress and the outputs of one stage."""

    def restore_progress(self, initial: StageProgress, buffer: Any, max_draw_count: int) -> StageProgress:
        """Return the saved progress and copy its outputs to `buffer`, or return `initial` if none can be used."""

    def save_progress(self, progress: StageProgress, buffer: Any, *, force: bool) -> None:
        """Save the progress and the outputs so far, if a save is due or `force` is set."""


class Stage:
    """Makes `draw_count` draws in each chain.

    Args:
        chains: The initial chains.
        draw_count: The number of draws to make in each chain.
        selector: Selects the outputs to store.
        stored_chain_count: Only the outputs of this many chains are stored. The default is all chains.
        thin: The number of sweeps between draws.
        statistics: The initial running statistics of the sites to summarize.
        store: Saves and restores the stage.
        buffer: The host arrays for the outputs. By default, they are allocated.

    Attributes:
        progress: It is replaced atomically, so after Ctrl-C it is still consistent with the start of `buffer`.
    """

    def __init__(
        self,
        chains: ChainSet,
        draw_count: int,
        selector: Selector,
        *,
        stored_chain_count: int | None = None,
        thin: int = 1,
        statistics: Mapping[str, RunningStatistics] | None = None,
        store: StageStore | None = None,
        buffer: Any = None,
    ) -> None:
        self.draw_count = draw_count
        self.selector = selector
        self.stored_chain_count = stored_chain_count or chains.chain_count
        self.thin = thin
        self.store = store
        self.progress = StageProgress(chains, 0, statistics or {})
        self.select_summarized = select_sites(self.progress.statistics)
        self.buffer = (
            chains.allocate_buffer(selector, self.stored_chain_count, draw_count) if buffer is None else buffer
        )

    def run(self, report_progress: ProgressCallback = lambda _: None) -> StageResult:
        """Make the draws that the store does not already hold."""
        if self.store:
            self.progress = self.store.restore_progress(self.progress, self.buffer, self.draw_count)
            report_progress(self.progress.draw_count * self.thin)
        chains, completed_count, _ = self.progress
        try:
            for segment in run_segments(
                chains,
                self.draw_count - completed_count,
                self.thin,
                self._select_all,
                self._get_buffers,
                report_progress,
            ):
                self._add_segment(segment)
                self._save_progress(force=self.progress.draw_count == self.draw_count)
        except KeyboardInterrupt:
            if not chains.devices.is_multiprocess:  # Saving is collective, and other processes may not be interrupted.
                self._save_progress(force=True)
            raise
        return StageResult(self.progress.chains, self.buffer)

    def _select_all(self, values: Values, histories: tuple[Any, ...]) -> tuple[Any, Values]:
        return self.selector(values, histories), self.select_summarized(values, histories)

    def _get_buffers(self, draw_count: int) -> tuple[Any, Any]:
        """Return a view of `buffer` for the next draws, and a temporary buffer for their summarized sites."""
        chains, start, _ = self.progress
        one_draw = chains.allocate_buffer(self.select_summarized, self.stored_chain_count, 1)
        if draw_bytes := sum(x.nbytes for x in one_draw.values()):
            draw_count = min(draw_count, max(1, _MAX_PENDING_BYTES // draw_bytes))
        view = jax.tree.map(lambda x: x[:, start : start + draw_count], self.buffer)
        return view, chains.allocate_buffer(self.select_summarized, self.stored_chain_count, draw_count)

    def _add_segment(self, segment: Segment) -> None:
        _, summarized_draws = segment.buffer
        statistics = {site: x.add_draws(summarized_draws[site]) for site, x in self.progress.statistics.items()}
        self.progress = StageProgress(segment.chains, self.progress.draw_count + segment.draw_count, statistics)

    def _save_progress(self, *, force: bool) -> None:
        if self.store:
            self.store.save_progress(self.progress, self.buffer, force=force)
