"""Finds the user's files, and reads them in each format."""
