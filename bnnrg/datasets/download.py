"""Lookup, download and checksum verification of public data files."""

import os
from dataclasses import dataclass
from pathlib import Path

from bnnrg.errors import DataUnavailableError, InputError

TIMEOUT_SECONDS = 15
RETRY_COUNT = 2


@dataclass(frozen=True)
class PublicFile:
    """A downloadable file. ``checksum`` has the format ``algorithm:digest``."""

    name: str
    url: str
    checksum: str

    def fetch_path(self) -> Path:
        """Return the verified file in ``BNNRG_DATA``, or else in the cache, downloading it if necessary."""
        import pooch

        if path := find_local_file(self.name):
            if not pooch.hashes.hash_matches(path, self.checksum):
                raise InputError(
                    f"{path} does not have the checksum {self.checksum}: it is truncated or another edition; "
                    f"replace it with {self.url}"
                )
            return path
        cache = pooch.Pooch(
            pooch.os_cache("bnnrg"),
            base_url="",
            registry={self.name: self.checksum},
            urls={self.name: self.url},
            retry_if_failed=RETRY_COUNT,
        )
        try:
            return Path(cache.fetch(self.name, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)))
        except (OSError, ValueError) as error:
            cause = "checksum mismatch" if type(error) is ValueError else type(error).__name__
            raise DataUnavailableError(
                f"{self.name} is not in BNNRG_DATA ({os.environ.get('BNNRG_DATA') or 'unset'}) or the cache, "
                f"and its download failed ({cause}); "
                f"get it from {self.url} and set BNNRG_DATA to its directory"
            ) from error


def find_local_file(name: str) -> Path | None:
    """Return the path of the file ``name`` in the directory ``BNNRG_DATA``, or None if there is none."""
    directory = os.environ.get("BNNRG_DATA")
    return path if directory and (path := Path(directory).expanduser() / name).is_file() else None
