"""Answers the requests that the explorer sends to a live kernel."""
