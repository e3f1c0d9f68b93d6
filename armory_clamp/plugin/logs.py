"""Our log messages in Armory's log."""

import logging

from armory import logs


class _ToArmory(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        origin = {"name": record.name, "function": record.funcName, "line": record.lineno}
        logs.log.patch(lambda entry: entry.update(origin)).log(
            record.levelname, record.getMessage()
        )


def join_armorys_log(folder: str) -> None:
    """Log from INFO up, to the terminal and to files in `folder`."""
    # Armory's own bridge files every message under `logging`, and so drops all but warnings.
    ours = logging.getLogger("armory_clamp")
    ours.handlers, ours.propagate = [_ToArmory()], False
    ours.setLevel(logging.INFO)
    # It also has libraries format each debug message, which slows Numba's compiler severalfold.
    for library in ("numba", "matplotlib"):
        logging.getLogger(library).setLevel(logging.WARNING)
    logs.filters.setdefault("armory_clamp", "INFO")
    logs.logfile_directory = None  # Armory refuses new filters once this is set
    logs.update_filters([])
    logs.make_logfiles(folder)
