"""Compare inference methods on one model, and reproduce the paper. See --help and docs/comparison.md."""

from bnnrg.cli import enable_compilation_cache, run_application
from bnnrg.cli.compare import app

if __name__ == "__main__":
    enable_compilation_cache()
    run_application(app)
