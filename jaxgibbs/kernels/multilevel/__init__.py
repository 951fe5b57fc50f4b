"""The multilevel block: fixed effects, group effects and their scales, in one kernel."""
