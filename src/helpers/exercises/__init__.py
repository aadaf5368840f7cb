"""Checks for the exercises at the end of each lesson."""

from helpers.exercises._grading import check

__all__ = ["check"]
