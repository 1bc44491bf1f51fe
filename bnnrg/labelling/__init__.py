"""Selecting sources for an expert to label."""
