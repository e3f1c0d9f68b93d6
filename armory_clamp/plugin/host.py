"""Armory's own folders."""

from pathlib import Path

from armory import paths

from armory_clamp.evaluation.loading import Host


def armorys_host(outside_armory: bool = False) -> Host:
    """Where Armory keeps and fetches things. `outside_armory` sets it up as `--no-docker` does."""
    if outside_armory:
        paths.set_mode("host")
    folders = paths.runtime_paths()
    return Host(Path(folders.saved_model_dir), Path(folders.dataset_dir), _fetch_weights)


def _fetch_weights(name: str) -> str:
    from armory.data.utils import maybe_download_weights_from_s3  # slow to import

    return str(maybe_download_weights_from_s3(name, auto_expand_tars=True))
