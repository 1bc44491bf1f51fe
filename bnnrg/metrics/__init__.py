"""Pure functions for any number of classes.

All except ``compute_conformal_sets`` and ``error_by_coverage`` are written in JAX and can be jitted. Results
are fractions or nats; only :func:`bnnrg.evaluate` converts to per cent.
"""

import lazy_loader

# Lazy, so that conformal sets do not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
