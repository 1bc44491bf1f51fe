"""Run PyBDSF or sep on an image, and save the detections. This file imports nothing from bnnrg.

python source_finders.py pybdsf|sep IMAGE OUT.npz
"""

import sys
import time
from pathlib import Path

import numpy as np


def run_pybdsf(path: str) -> tuple[np.ndarray, float, float]:
    """Return the row and column of each source, by PyBDSF's defaults but for the peak threshold."""
    import bdsf

    start = time.perf_counter(), time.process_time()
    image = bdsf.process_image(path, thresh="hard", thresh_isl=3.0, thresh_pix=4.5, quiet=True)
    image.write_catalog(outfile=f"{path}.srl.fits", format="fits", catalog_type="srl", clobber=True)
    pixels = np.array([image.sky2pix(source.posn_sky_centroid)[::-1] for source in image.sources])
    return pixels, time.perf_counter() - start[0], time.process_time() - start[1]


def run_sep(path: str) -> tuple[np.ndarray, float, float]:
    """Return the islands that sep finds with bnnrg's thresholds, without filtering or deblending."""
    import sep
    from astropy.io import fits

    sep.set_extract_pixstack(10**6)
    start = time.perf_counter(), time.process_time()
    values = fits.getdata(path).astype(np.float32)
    background = sep.Background(values, bw=80, bh=80)
    background.subfrom(values)
    noise = background.rms()
    islands = sep.extract(values, 3, err=noise, minarea=7, filter_kernel=None, deblend_cont=1, clean=False)
    islands = islands[islands["peak"] > 4.5 * noise[islands["ypeak"], islands["xpeak"]]]
    return (
        np.stack([islands["y"], islands["x"]], 1),
        time.perf_counter() - start[0],
        time.process_time() - start[1],
    )


if __name__ == "__main__":
    finder_name, image_path, output_path = sys.argv[1:]
    pixels, seconds, cpu_seconds = {"pybdsf": run_pybdsf, "sep": run_sep}[finder_name](image_path)
    np.savez(Path(output_path), pixels=pixels, seconds=seconds, cpu_seconds=cpu_seconds)
