"""Classify a catalogue with Cutout2D, sigma_clipped_stats and the PyTorch LeNet, 200 draws, batched.

    python -m benchmarks.astropy_baseline MOSAIC CATALOGUE OUTPUT

Unlike bnnrg, it neither resamples the pixels nor smooths the beam.
"""

import sys

import ivon
import numpy as np
import torch
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.stats import sigma_clipped_stats
from astropy.table import Table
from astropy.wcs import WCS

from benchmarks.pytorch_peer import BATCH_SIZE, MEAN, STD, build_lenet

DRAW_COUNT = 200


def main(mosaic_path: str, catalogue_path: str, output_path: str) -> None:
    """Write the catalogue to ``output_path``, with the mean FRI probability in the column ``p_FRI``."""
    table, stamps = Table.read(catalogue_path), []
    with fits.open(mosaic_path) as hdus:
        for position in zip(
            *WCS(hdus[0].header).world_to_pixel(SkyCoord(table["RA"], table["DEC"])), strict=True
        ):
            cutout = Cutout2D(hdus[0].data, position, 300, mode="trim").data.astype(np.float32)
            stamp = Cutout2D(hdus[0].data, position, 150, mode="partial", fill_value=0).data
            stamp = np.where(stamp > 3 * sigma_clipped_stats(cutout)[2], stamp, 0)
            stamps.append(stamp / stamp.max())
    torch.set_flush_denormal(True)
    network = build_lenet(tuned=True).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    posterior = ivon.IVON(network.parameters(), lr=0.2, ess=5840, hess_init=0.5)
    inputs = (torch.tensor(np.array(stamps, np.float32))[:, None] - MEAN) / STD
    batches, probability_sums = (
        inputs.contiguous(memory_format=torch.channels_last).split(BATCH_SIZE),
        torch.zeros(len(table)),
    )
    for _ in range(DRAW_COUNT):
        with torch.no_grad(), posterior.sampled_params():
            probability_sums += torch.cat([network(batch) for batch in batches]).softmax(-1)[:, 0]
    table["p_FRI"] = probability_sums.numpy() / DRAW_COUNT
    table.write(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
