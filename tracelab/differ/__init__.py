"""Compares two runs. `structure.py` pairs their ops by name, and `values/` by their numbers."""
