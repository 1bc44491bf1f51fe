"""Stamp extraction and classification of entire catalogues, in resumable shards."""
