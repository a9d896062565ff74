"""Runs that fail outright: with an exception, or with NaN or inf."""
