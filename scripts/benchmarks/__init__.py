"""The contenders that scripts/benchmark.py times."""
