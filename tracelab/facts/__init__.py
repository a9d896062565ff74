"""Says once what the records of a run mean. Checks, diffs and pictures read these facts."""
