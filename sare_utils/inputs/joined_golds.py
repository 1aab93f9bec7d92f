"""Golds and verdicts that are kept in a file of their own, as a batch job's must be."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs import sources
from sare_utils.inputs.cells import as_list
from sare_utils.inputs.column_roles import GOLD_ROLES, Columns, known_names
from sare_utils.inputs.records import Placed, Record, at_row, reading, row_id
from sare_utils.inputs.trace_columns import TRACE_ROLES

log = logging.getLogger(__name__)
_ROLES = {"id": f"custom_id; {TRACE_ROLES['id']}", **GOLD_ROLES, "is_correct": TRACE_ROLES["is_correct"]}


def read_golds(
    source: sources.Source, named: Mapping[str, Any] | None, kind: str | None
) -> dict[str, Record]:
    """The gold and the verdict that `source` has for each id. `named` and `kind` are the settings."""
    table, label = sources.open_table(source, known_names(_ROLES, named)), sources.label(source)
    with reading(label):
        columns = Columns(table, _ROLES, named)
        columns.require("id")
        columns.require("gold", "is_correct")
        golds: dict[str, Record] = {}
        for place, row in columns.by_role(kind):
            if "id" not in row:
                raise SareError(f"{place} has no {columns.of['id'][0]}.")
            name = row_id(row.pop("id"))
            if golds.setdefault(name, row) != row:
                raise SareError(f"{place} gives {name!r} another answer than an earlier row does.")
    columns.report(label)
    return golds


def join_golds(traces: list[Placed], golds: dict[str, Record]) -> None:
    """Give each of the `traces` the row of `golds` for its own id, or else for its request's."""
    names: list[Any] = [trace.get("custom_id", trace["id"]) for _, trace in traces]
    counts, seen, missing = Counter(names), Counter[str](), 0
    for (place, trace), name in zip(traces, names, strict=True):
        shared, own = dict(golds.get(name, {})), golds.get(trace["id"], {}) if trace["id"] != name else {}
        if "is_correct" in shared and not trace.get("failed"):
            verdicts = as_list(shared["is_correct"]) or [shared["is_correct"]]
            with at_row(place):
                if len(verdicts) != counts[name]:
                    raise SareError(f"{name!r} has {counts[name]} responses, so it needs as many verdicts.")
            shared["is_correct"] = verdicts[seen[name]]
        seen[name] += 1
        trace |= shared | own
        if trace.get("failed"):
            trace.pop("is_correct", None)
        missing += not (shared or own)
    if missing == len(traces):
        raise SareError(f"none of its ids, such as {names[0]!r}, is in the file of golds.")
    if missing:
        log.warning("%d of %d traces have no row in the file of golds.", missing, len(traces))
