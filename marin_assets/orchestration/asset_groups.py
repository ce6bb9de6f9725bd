"""The groups that assets are in, and the UI's page that shows them all open."""

import re
from collections.abc import Iterable


def group_name(artifact: str) -> str:
    folder, _, rest = artifact.partition("/")
    return re.sub(r"\W", "_", folder) if rest else "artifacts"


def graph_page(artifacts: Iterable[str]) -> str:
    """The UI collapses every group that the address does not list, by the id that it has across code locations."""
    groups = sorted(set(map(group_name, artifacts)))
    return "/asset-groups?expanded=" + ",".join(f"global@global:{group}" for group in groups)
