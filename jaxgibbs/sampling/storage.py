"""Which sites a run stores or summarizes, and the host memory that they need."""

import math
from dataclasses import dataclass
from typing import Self

from jaxgibbs import host
from jaxgibbs.diagnostics.convergence import MAX_CHECKED_DETERMINISTIC_SIZE
from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.model import Structure
from jaxgibbs.sampling.options import Options, parse_site_names


@dataclass(frozen=True)
class Storage:
    structure: Structure
    stored_sites: list[str]  # whose draws are stored
    summarized_sites: list[str]  # whose draws are reduced to running statistics
    thin: int

    @classmethod
    def from_options(cls, structure: Structure, options: Options) -> Self:
        """Apply `keep`, `summarise` and `thin`. A site that the convergence check needs is summarized if not stored."""
        shapes = structure.shapes
        stored = shapes if options.keep is None else parse_site_names("keep", options.keep, shapes)
        required = {*structure.latents, *parse_site_names("summarise", options.summarise or [], shapes)}
        required |= {site for site, shape in shapes.items() if math.prod(shape) <= MAX_CHECKED_DETERMINISTIC_SIZE}
        return cls(
            structure,
            stored_sites=[site for site in shapes if site in stored],
            summarized_sites=[site for site in shapes if site in required and site not in stored],
            thin=int(options.thin),
        )

    @property
    def recorded_sites(self) -> list[str]:
        return self.stored_sites + self.summarized_sites

    @property
    def _bytes_per_draw(self) -> int:
        return self.structure.count_bytes(self.stored_sites)

    def get_max_draw_count(self, chain_count: int) -> float:
        """Return the number of draws for each chain that fit in the available host memory."""
        return host.get_draw_memory_limit() / max(chain_count * self._bytes_per_draw, 1)

    def check_memory(self, chain_count: int, draw_count: int) -> None:
        """Raise ModelError if the draws and the running statistics do not fit in the available host memory."""
        element_count = sum(math.prod(self.structure.shapes[site]) for site in self.summarized_sites)
        statistics_bytes = 2 * RunningStatistics.estimate_bytes(chain_count, element_count)  # An update makes a copy.
        host.check_draw_memory(
            f"{chain_count:,} chains of {draw_count:,} draws",
            chain_count * draw_count * self._bytes_per_draw + statistics_bytes,
            "Lower chains= or draws=, or store less with thin= or keep=",
        )
