"""A service's log: one JSON object a line, on standard error."""

import datetime
import json
import logging
from typing import Any

log = logging.getLogger("tokenreel")


def event(name: str, level: int = logging.INFO, **fields: Any) -> None:
    log.log(level, name, extra={"fields": fields})


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json())
    log.handlers[:], log.propagate = [handler], False
    log.setLevel(logging.INFO)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
