"""The work of one shard: from regions of images, or from stamps, to classified galaxies."""

from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from bnnrg.datasets import Dataset
from bnnrg.detection.matching import NO_GALAXY
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.results import GalaxyPrediction
from bnnrg.images.cutouts import SetBatch
from bnnrg.images.fits import ImageOptions
from bnnrg.images.flags import Flags
from bnnrg.survey import grades
from bnnrg.survey.extraction import ExtractionTask
from bnnrg.survey.galaxy_shards import (
    GalaxyShard,
    compute_keys,
    concatenate_shards,
    create_galaxy_records,
)
from bnnrg.survey.prediction import PredictionTask
from bnnrg.survey.region_search import RegionSearch, convert_to_icrs
from bnnrg.survey.regions import RegionBatch, StampBatch


@dataclass(frozen=True)
class GalaxyTask:
    """Finds and classifies the galaxies of a batch. The task, its argument and its result are picklable."""

    prediction: PredictionTask
    options: ImageOptions

    def __call__(self, batch: RegionBatch | StampBatch) -> GalaxyShard:
        # The matrices are small, so BLAS threads only wait for each other, and would change the rounding.
        with threadpool_limits(1, "blas"):
            if isinstance(batch, StampBatch):
                return self._classify_stamps(batch)
            return self._classify_regions(batch)

    @property
    def posterior(self) -> SurveyPosterior:
        """The posterior, with the run's scheme selected."""
        posterior = self.prediction.posterior.load_posterior()
        assert isinstance(posterior, SurveyPosterior)
        return posterior

    def create_empty_shard(self) -> GalaxyShard:
        """Return a shard without galaxies or rows."""
        return GalaxyShard.from_galaxies(self._create_records(0))

    def _create_records(self, count: int) -> np.ndarray:
        posterior = self.posterior
        shape = len(posterior.class_names), self.prediction.draw_count, posterior.shift.galaxies.shape[1]
        return create_galaxy_records(count, *shape)

    def _record_classes(
        self, records: np.ndarray, prediction: GalaxyPrediction, rows: np.ndarray | slice
    ) -> None:
        columns = self.prediction.summarise_prediction(self.posterior.build_prediction(prediction))
        for name, values in (columns | {"p_bent": prediction.bent_probabilities}).items():
            records[name][rows] = values

    def _classify_regions(self, batch: RegionBatch) -> GalaxyShard:
        search = RegionSearch(self.posterior, self.options, self._create_records)
        results = list(map(search.search_region, batch.regions))
        shard = concatenate_shards([self.create_empty_shard(), *(result.shard for result in results)])
        if not (parts := [result.galaxies for result in results if result.galaxies]):
            return shard
        prediction = self.posterior.classify_selections(
            [part.selection for part in parts], self.prediction.draw_count, self.prediction.seed
        )
        self._record_classes(records := shard.galaxies, prediction, slice(None))
        records["position_error"] = prediction.position_errors * records["beam"]
        records["host_probability"], rows = prediction.host_probabilities, slice(0, 0)
        for part in parts:
            rows = slice(rows.stop, rows.stop + len(part.selection.galaxy_indices))
            records["ra"][rows], records["dec"][rows] = convert_to_icrs(
                part.projection, prediction.positions[rows]
            )
            records["host_index"][rows] = np.r_[part.host_rows, -1][prediction.host_indices[rows]]
            records["reason"][rows] = part.evidence.select_reasons(records["shift_pvalue"][rows])
        return shard

    def _classify_stamps(self, batch: StampBatch) -> GalaxyShard:
        extractor = self.prediction.posterior.create_extractor(self.options)
        stamps = ExtractionTask(extractor, include_flags=True)(batch.stamps)
        snr, valid_fractions, *widths = stamps.quality[stamps.is_ok].T
        beams, records = np.sqrt(np.prod(widths, 0)).round(2), self._create_records(len(snr))
        for beam in np.unique(beams).tolist():
            data = Dataset(
                stamps.pixels[beams == beam], resolution=extractor.resolution.replace(beam_arcsec=beam)
            )
            prediction = self.posterior.classify_stamps(
                data, self.prediction.draw_count, self.prediction.seed
            )
            self._record_classes(records, prediction, beams == beam)
        flags = Flags(*stamps.flags[stamps.is_ok].T)
        if isinstance(batch.stamps, SetBatch):
            keys = batch.stamps.image_indices
        else:
            keys = compute_keys(batch.image_indices, np.zeros((1, 2), int))
        records["key"], records["image"] = keys[stamps.is_ok], batch.image_indices[stamps.is_ok]
        records["snr"], records["valid_fraction"], records["beam"] = snr, valid_fractions, beams
        records["unresolved"], records["too_large"] = flags.unresolved, flags.too_large
        records["edge"] = flags.edge
        records["reason"] = grades.Evidence(
            is_sidelobe=np.zeros(len(snr), bool),
            is_touching=np.zeros(len(snr), bool),
            is_small=records["unresolved"],
            is_faint=snr < grades.MIN_PEAK_SNR,
            is_ambiguous=np.zeros(len(snr), bool),
            is_at_edge=records["too_large"],
        ).select_reasons(records["shift_pvalue"])
        return GalaxyShard.from_galaxies(
            records,
            rows=stamps.rows,
            statuses=stamps.statuses,
            matches=np.where(stamps.is_ok, stamps.is_ok.cumsum() - 1, NO_GALAXY),
            is_off_centre=stamps.flags[:, Flags._fields.index("off_centre")],
            positions=stamps.positions,
            image_indices=batch.image_indices,
        )
