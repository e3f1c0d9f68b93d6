"""Checked, cached downloads, and archives unpacked safely."""

import logging
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

import pooch

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import inside, reading

log = logging.getLogger(__name__)

ARMORY_BUCKET = "https://armory-public-data.s3.us-east-2.amazonaws.com"


def download(url: str, sha256: str | None, cache: Path) -> Path:
    """The file at `url`, fetched unless `cache` holds it."""
    try:
        return Path(pooch.retrieve(url, sha256, path=cache))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{url}: the download failed ({cause:.300})") from None


def unpacked(source: str | Path, sha256: str, cache: Path) -> Path:
    """The folder of a tar archive's content. `source` is a URL, or a Path to use in place."""
    target = cache / sha256[:16]
    if isinstance(source, Path):
        with reading(source, "archive"):
            found = pooch.file_hash(str(source))
        if found != sha256:
            raise InputError(f"{source}: its SHA-256 is {found}, not the expected {sha256}")
    if target.is_dir():
        return target
    archive = source if isinstance(source, Path) else download(source, sha256, cache)
    log.info("Unpacking %s", archive)
    cache.mkdir(parents=True, exist_ok=True)
    # Renamed only when whole, so that an interrupted run leaves nothing that looks finished.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".unpacking") as scratch:
        try:
            _extract(archive, Path(scratch, "content"))
            Path(scratch, "content").rename(target)
        except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
            if not target.is_dir():  # another run may have got there first
                cause = " ".join(str(error).split())
                raise InputError(f"{archive}: cannot unpack ({cause})") from None
    return target


def _extract(archive: Path, folder: Path) -> None:
    """Plain files alone, since a link could lead a later one out of the folder."""
    with tarfile.open(archive) as members:
        for member in members:
            path = folder / inside(member.name, archive)
            if member.isfile() and (content := members.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
