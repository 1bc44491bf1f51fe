"""Readers and writers of source catalogues."""
