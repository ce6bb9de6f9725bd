"""`ExperimentComponent`: `dagster_definitions` from a `defs.yaml`."""

import dagster as dg

from marin_assets.orchestration.experiments import load_declarations
from marin_assets.orchestration.project.api import dagster_definitions


class ExperimentComponent(dg.Component, dg.Resolvable, dg.Model):
    """The assets, checks and automation of marin-assets experiments, as a component for `dg`.

    Args:
        experiment: An experiment with a `build()` function, or a list of them. Each is a `.py` file beside `defs.yaml`
            or in the project's root, a module, or a shipped name.
        deps: The keys of your assets that ours depend on, by our names.
        prefix: The store, as a folder or a bucket's URL. By default the cluster's, or else `MARIN_PREFIX`.
        cluster: The cluster of `.marin.yaml` that the steps run on. By default `MARIN_CLUSTER`, or else this machine.

    Example:
        # defs.yaml:
        #   type: marin_assets.ExperimentComponent
        #   attributes:
        #     experiment: tickets.py
        #     deps:
        #       tokenized/tickets: [exports/tickets]
    """

    experiment: str | list[str]
    deps: dict[str, list[str]] | None = None
    prefix: str | None = None
    cluster: str | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        def located(name: str) -> str:
            files = (folder / name for folder in (context.path, context.project_root))
            return next((str(file) for file in files if file.is_file()), name)

        names = [self.experiment] if isinstance(self.experiment, str) else self.experiment
        handles, automations = load_declarations(list(map(located, names)))
        return dagster_definitions([*handles, *automations], deps=self.deps, prefix=self.prefix, cluster=self.cluster)
