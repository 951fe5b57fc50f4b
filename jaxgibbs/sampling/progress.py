"""Progress reporting."""

from collections.abc import Callable

from tqdm import tqdm

ProgressCallback = Callable[[int], object]  # It receives the number of sweeps since its previous call.

_COUNTER_FORMAT = "{desc}: {n:.0f} {unit} [{elapsed}]"
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} [{elapsed}<{remaining}]"


def create_progress_bar(description: str, total: int | None, is_enabled: bool, unit: str = "sweeps") -> tqdm:
    """Return a progress bar, or a counter if `total` is unknown."""
    bar_format = _BAR_FORMAT if total else _COUNTER_FORMAT
    return tqdm(desc=description, total=total, unit=unit, disable=not is_enabled, leave=False, bar_format=bar_format)
