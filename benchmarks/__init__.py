"""Side-by-side measurements. `python -m benchmarks --help` lists them."""

from pathlib import Path

NO_DATA = "the real CARLA frames are not in ./data; docs/data.md says what goes there"


def real_data():
    """The folder of real CARLA frames, in the checkout or shared with others beside it."""
    root = Path(__file__).parents[1]
    return next(filter(Path.is_dir, [root / "data", root.parent / "shared/data"]), None)
