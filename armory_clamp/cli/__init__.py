"""The `armory-clamp` command. Commands import what they need, so that `--help` is instant."""

import logging
import sys

import typer

from armory_clamp._support.errors import InputError, printable
from armory_clamp.cli import profiles, results, studies, train

app = typer.Typer(
    help="Defend object detectors against adversarial patches, and test whether it holds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    studies.demo
)
for _command in (
    studies.audit,
    studies.run,
    studies.init,
    results.report,
    results.check,
    profiles.calibrate,
    profiles.apply,
    train.train,
):
    app.command()(_command)


class _OneLine(logging.Handler):
    """Finds standard error anew each time, so that lines go above a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._about_data: set[str] = set()  # said once, though a command opens it several times

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(f"{record.levelname}: {record.getMessage()}")
        if line not in self._about_data:
            print(line, file=sys.stderr)
        if record.name.startswith("armory_clamp.datasets"):
            self._about_data.add(line)


def main() -> None:
    """Run the command. Bad input ends it with one line, and status 1."""
    logging.basicConfig(handlers=[_OneLine()])
    logging.getLogger("armory_clamp").setLevel(logging.INFO)
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ImportError as error:
        if "libGL" not in str(error):
            raise
        # Armory's tidecv installs the desktop build of OpenCV over the headless one.
        sys.exit(
            "error: OpenCV needs libGL. Run: pip install --force-reinstall --no-deps "
            "opencv-python-headless"
        )
