"""Logs as one JSON object a line. They never hold a prompt, a result or an error's text."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

_log = logging.getLogger("mdha.server")


def log(event: str, **fields: Any) -> None:
    _log.info(event, extra={"fields": fields})


def log_error(event: str, **fields: Any) -> None:
    """For what an operator must act on."""
    _log.error(event, extra={"fields": fields})


def log_as_json(logger: logging.Logger) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logger.addHandler(handler)
    logging.getLogger("mdha").setLevel(logging.INFO)


def where(error: BaseException) -> list[str]:
    """An unexpected error's type and frames, without its message, which may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-5:]
    return [type(error).__name__, *(f"{frame.filename}:{frame.lineno}" for frame in frames)]


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: dict[str, Any] = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            line["error"] = where(record.exc_info[1])
        return json.dumps(line | getattr(record, "fields", {}))
