"""The `ferrywire` logger. `logging` is slow to import, so that waits until it is needed."""

import sys

_WARNING = 30
_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40}
_LEVELS |= {"FATAL": 50, "CRITICAL": 50, "OFF": 60}
_applied: int | None = None


def configure(level: int | None) -> int:
    """Apply a level from the environment, if there is one, and give the level in force."""
    global _applied
    if level is None and "logging" not in sys.modules:
        return _WARNING
    import logging

    logger = logging.getLogger("ferrywire")
    if level is not None and level != _applied:
        _applied = level
        logger.setLevel(level)
        if logging.lastResort and not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
            # It stands in for logging's last resort, and yields once the program has handlers.
            handler.addFilter(lambda _: not logging.root.handlers)
            logger.addHandler(handler)
    return min(logger.getEffectiveLevel(), 255)


def configure_by_name(name: str) -> None:
    """Apply another library's level, such as `WARN`. An unknown name changes nothing."""
    configure(_LEVELS.get(name.strip().upper()))


def emit(level: int, message: str) -> None:
    """Log a record. This opens no file, as descriptors may have run out."""
    if "logging" in sys.modules:
        import logging  # Waits, if another thread is halfway through importing it.

        logging.getLogger("ferrywire").log(level, "%s", message)
    elif level >= _WARNING and sys.stderr is not None:
        # What `logging` does in a program that has not set it up.
        try:
            print(message, file=sys.stderr, flush=True)
        except (OSError, ValueError):
            pass  # Standard error is closed.
