"""Warm-up adaptation of step sizes, mass matrices and kernel schedules, from arrays on the host."""
