"""The course as a book: its pages, and the settings for Sphinx."""
