"""Traces, findings, diffs and watches as plain text."""
