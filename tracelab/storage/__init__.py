"""The trace file and the wire format. They share one schema: docs/format.md."""
