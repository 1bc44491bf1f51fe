"""Plots that take ``ax``, and self-contained HTML reports that embed them."""

import lazy_loader

# Lazy, so that a page without figures does not import the comparison.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
