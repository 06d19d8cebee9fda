"""The report: one HTML file that shows a store's boards, and needs no network."""

from warpwright.report.page import Report, follow, write

__all__ = ["Report", "follow", "write"]
