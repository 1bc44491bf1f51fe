"""The CPU stage of a run: stamp extraction and quality flags. This module does not import JAX."""

from dataclasses import dataclass

import numpy as np

from bnnrg.images.cutouts import Batch, CutoutExtractor
from bnnrg.images.flags import Flags, compute_flags
from bnnrg.survey.shards import SourceRecords


@dataclass(frozen=True)
class StampShard(SourceRecords):
    """The stamps of one batch."""

    pixels: np.ndarray
    """The uint8 stamps of only the sources that are ``is_ok``, of shape (stamp, y, x)."""
    flags: np.ndarray
    """Booleans of shape (source, flag), in the order of :class:`Flags`. Empty unless they were requested."""


@dataclass(frozen=True)
class ExtractionTask:
    """Extracts the stamps of a batch. The task, its argument and its result are picklable."""

    extractor: CutoutExtractor
    include_flags: bool = False

    def __call__(self, batch: Batch) -> StampShard:
        stamps, size = list(batch.extract_stamps(self.extractor)), self.extractor.size
        quality = [(stamp.snr, stamp.valid_fraction, *stamp.beam_widths) for stamp in stamps]
        pixels = [stamp.pixels for stamp in stamps if stamp.pixels is not None]
        flags = [compute_flags(stamp, self.extractor.resolution) for stamp in stamps if self.include_flags]
        return StampShard(
            rows=batch.rows,
            statuses=np.array([stamp.status for stamp in stamps], str),
            image_names=np.array([stamp.image_name for stamp in stamps], str),
            positions=np.reshape([stamp.position for stamp in stamps], (-1, 2)),
            quality=np.reshape(quality, (-1, 4)),
            pixels=np.array(pixels, np.uint8).reshape(-1, size, size),
            flags=np.array(flags, bool).reshape(-1, len(Flags._fields)),
        )
