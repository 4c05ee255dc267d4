"""The page that lists datasets."""

import json
from typing import Any

from tokenreel.dataserver.web.lengths import histogram
from tokenreel.errors import TokenreelError
from tokenreel.store.array import TokenArray
from tokenreel.store.beats import beat_of, current_info
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Snapshot


def datasets_page(catalog: Catalog, names: list[str]) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {}
    for name in names:
        try:
            found[name] = _summary(catalog.open(name))
        except TokenreelError as error:
            found[name] = {"problem": str(error)}
    building = any("info" in held and held["info"].status == "building" for held in found.values())
    return {"datasets": found, "refresh": building}


def _summary(snapshot: Snapshot) -> dict[str, Any]:
    info, header = current_info(snapshot), snapshot.header
    build = header.builds[-1]
    arrays = {name: TokenArray.of(snapshot.split(name, "train")) for name in info.sources}
    beat = beat_of(snapshot) if header.status == "building" else None
    return {
        "info": info,
        "build": build,
        "budgets": {name: one["train"] for name, one in build.budgets.items() if "train" in one},
        "expected_tokens": beat.expected_tokens if beat else 0,
        "appending": info.status != "complete" and header.finished_build is not None,
        "fields": snapshot.field_types,
        "parent": header.parent.path if header.parent else "",
        "selection": json.dumps(header.selection, ensure_ascii=False) if header.selection else "",
        "arrays": arrays,
        "train_tokens": sum(array.tokens for array in arrays.values()),
        "lengths": {
            name: histogram(array)
            for name, array in arrays.items()
            if array.documents and info.boundaries
        },
    }
