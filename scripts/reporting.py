"""Timing, command-line and Markdown helpers that the benchmark scripts share."""

import argparse
import os
import resource
import time
from typing import Any, NamedTuple

UNCACHED_ENVIRONMENT = os.environ | {"JAXGIBBS_DISABLE_CACHE": "1"}


class TimedResult(NamedTuple):
    value: Any
    seconds: float


def time_call(function, *args, **kwargs):
    start_time = time.perf_counter()
    return TimedResult(function(*args, **kwargs), time.perf_counter() - start_time)


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def create_parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*columns):
    """Print the header of a Markdown table."""
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)
