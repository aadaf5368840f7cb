"""Shared code for the course. Import the part you need: `from helpers import diagnose`."""
