"""A line of the log for each request."""

import logging

from carpool_server.observability.logs import ACCESS_LOG, EACH
from carpool_server.observability.tracing.sampling import TRACE_PARENT_FORM
from carpool_server.serving.following import TRACE_PARENT, Ended, Identities
from carpool_server.serving.request_ids import RequestId, shown_id

logger = logging.getLogger(ACCESS_LOG)
logger.setLevel(logging.INFO)  # It has its own switch, so `log_level` does not silence it.


def log_requests(ended: Ended, identities: Identities) -> None:
    shared: dict[str, object] = {
        "model": ended.model,
        "version": ended.version,
        "api": ended.api,
        "status": ended.code.name if ended.code else "OK",
        "seconds": round(ended.seconds, 6),
    }
    if run := ended.run:
        shared["queue_seconds"] = round(run.queue_seconds, 6)
        shared["compute_seconds"] = round(run.compute_seconds, 6)
        shared["batch_size"] = run.batch_size
    callers = zip(identities.ids(), identities.headers(TRACE_PARENT), strict=True)
    shared[EACH] = [_own_fields(*caller) if any(caller) else {} for caller in callers]
    # Not `info`, which would walk the stack to find this line.
    logger.handle(
        logger.makeRecord(ACCESS_LOG, logging.INFO, "", 0, "Request", (), None, "", shared)
    )


def _own_fields(request_id: RequestId, parent: str) -> dict[str, str]:
    fields = {"request_id": shown_id(request_id)} if request_id else {}
    if trace := TRACE_PARENT_FORM.fullmatch(parent):
        fields["trace_id"] = trace["trace"]
    return fields


def log_turned_away(reason: str) -> None:
    logger.info("Request turned away unread", extra={"reason": reason})
