"""Takes a MetaSchedule record apart without parsing its trace, which is most of its text."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

from tunebook._records import notes


class RecordParts(NamedTuple):
    trace_text: bytes
    times: Any
    #: Records that end alike share these two, so they must not be changed.
    target: Any
    args_info: Any
    #: The name that its note knows it by, as ``notes.trial_id`` gives it.
    trial_id: str


def record_parts(record: bytes) -> RecordParts:
    """Split a sound line, ``[workload,[trace,times,target,args_info]]``."""
    # As we write a record, the first object is its target, and the list before that is its times.
    brace = record.find(b'{"')
    is_plain = brace > 0 and record.endswith(b"],", 0, brace)
    if is_plain and (ending := _ending(record[brace:])):
        times_start = record.rfind(b",[", 0, brace)
        trace_text = record[record.find(b",[") + 2 : times_start]
        if trace_text.startswith(b"[[") and _is_as_hashed(trace_text):
            target, args_info, target_text = ending
            name = hashlib.sha256(b"[%b,%b]" % (trace_text, target_text)).hexdigest()[:32]
            times = json.loads(record[times_start + 1 : brace - 1].decode())
            return RecordParts(trace_text, times, target, args_info, name)
    trace, times, target, args_info = json.loads(record)[1]
    name = notes.trial_id(trace, target)
    return RecordParts(notes.trace_text(trace), times, target, args_info, name)


@functools.lru_cache(maxsize=64)
def _ending(text: bytes) -> tuple[Any, Any, bytes] | None:
    """Parse ``target,args_info]]``. Return None for other text, as from an object in a trace."""
    try:
        ((target, args_info),) = json.loads(b"[[" + text)
    except ValueError:
        return None
    return target, args_info, json.dumps(target, sort_keys=True, separators=(",", ":")).encode()


def _is_as_hashed(trace_text: bytes) -> bool:
    """Tell whether a trace is in the form that ``notes.trial_id`` hashes: compact, and ASCII."""
    return trace_text.isascii() and b"\x7f" not in trace_text and b", " not in trace_text
