"""The kinds of finding that code outside the checks reports."""

from tracelab.checks.registry import declare_kind

declare_kind("rerun-differs", 830)
declare_kind("fast-path", 930)
declare_kind("truncated", 950)
declare_kind("check-failed", 970)
declare_kind("internal", 980)
