"""Compares two implementations by their numbers. Start reading at `comparer.py`."""
