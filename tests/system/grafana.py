"""Loads each dashboard into the types of Grafana's Foundation SDK, which drop any field that Grafana does not know."""

import json
import pathlib
import sys

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard


def lost(ours, theirs, place):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in ours.items():
            yield from lost(value, theirs.get(key), f"{place}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for position, pair in enumerate(zip(ours, theirs)):
            yield from lost(*pair, f"{place}[{position}]")
    elif ours != theirs:
        yield place


def through_the_sdk(dashboard):
    return json.loads(JSONEncoder().encode(Dashboard.from_json(dashboard)))


register_default_plugins()
failed = 0
paths = sorted((pathlib.Path(__file__).parents[2] / "dashboards").glob("*.json"))
for path in paths:
    dashboard = json.loads(path.read_text())
    places = list(lost(dashboard, through_the_sdk(dashboard), path.name))
    print(*(f"unknown to Grafana: {place}\n" for place in places), sep="", end="")
    failed += bool(places)

    # The check is worth something only if it reaches into each panel's own options.
    for panel in dashboard["panels"]:
        panel["options"]["madeUp"] = True
    assert len(list(lost(dashboard, through_the_sdk(dashboard), ""))) == len(places) + len(dashboard["panels"])

print(f"{len(paths) - failed} passed, {failed} failed")
sys.exit(failed)
