"""Saves and restores state, so that the user's code can run again with no side effects."""
