"""The expected log pointwise predictive density (ELPD) of held-out data, as ArviZ's result type."""

import math
from typing import ClassVar

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData
from scipy.special import logsumexp


class HeldOutELPD(ELPDData):
    """An ELPD that needs no importance sampling. Its effective number of parameters, ``p``, is NaN."""

    _kind: ClassVar[str] = "held_out"


def compute_elpd(log_likelihoods: np.ndarray) -> HeldOutELPD:
    """Return the ELPD of held-out rows, from their ``log_likelihoods`` (draw, row)."""
    draw_count, row_count = log_likelihoods.shape
    pointwise = logsumexp(log_likelihoods.astype(float), 0) - math.log(draw_count)
    return HeldOutELPD(
        elpd=float(pointwise.sum()),
        se=math.sqrt(row_count * pointwise.var()),
        p=math.nan,
        n_samples=draw_count,
        n_data_points=row_count,
        scale="log",
        warning=False,
        good_k=math.nan,
        elpd_i=xr.DataArray(pointwise, dims="row", name="elpd_i"),
    )
