"""The planner, which partitions the sites into blocks and chooses an update for each, with a reason."""

from jaxgibbs.planner.plans import Plan, plan

__all__ = ["Plan", "plan"]
