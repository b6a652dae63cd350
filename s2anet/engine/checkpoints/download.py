"""Downloads published weights into the cache."""

from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from torch.hub import download_url_to_file

from s2anet.engine.converters.published import PublishedWeights
from s2anet.errors import UserError
from s2anet.utils.console import print_message


def download_weights(entry: PublishedWeights) -> Path:
    """Return the cached file of `entry`, downloading it first if necessary.

    The file enters the cache only after it is complete and its hash has been verified.
    """
    path = entry.cache_path
    if path.is_file():
        return path
    instructions = f"Download it from {entry.url} and save it as {path}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.sha256 is None:
        raise UserError(f"{entry.name} can be downloaded only in a browser. {instructions}")
    with FileLock(path.with_suffix(".lock")):  # only one rank downloads
        if not path.is_file():
            print_message(f"Downloading {entry.name} ({entry.license}) from {entry.url}")
            try:
                download_url_to_file(entry.url, str(path), entry.sha256)
            except (OSError, HTTPException) as error:
                raise UserError(f"cannot download {entry.name}: {error}. {instructions}") from None
            except RuntimeError as error:
                problem = f"the download of {entry.name} was truncated or altered"
                raise UserError(f"{problem}, and was discarded: {error}. Try again.") from None
    return path
