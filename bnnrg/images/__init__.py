"""Readers of radio images, and the extraction of stamps from them."""
