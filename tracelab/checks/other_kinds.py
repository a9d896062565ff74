"""The kinds of finding that code outside the checks reports."""

from tracelab.checks.registry import declare_kind

declare_kind("samples-mix", 410, explains=["future-leak", "padding", "batch-position"])
declare_kind("batch-position", 420)
declare_kind("future-leak", 430)
declare_kind("rerun-differs", 830)
declare_kind("experiment", 920)
declare_kind("fast-path", 930)
declare_kind("truncated", 950)
declare_kind("check-failed", 970)
declare_kind("internal", 980)
