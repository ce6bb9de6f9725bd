"""On a fake TPU VM's PYTHONPATH. The one thing that it changes: a step that asks for TPUs gets this machine's CPU."""

import dataclasses
import importlib.machinery
import sys


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "marin_assets.steps.devices":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            claim = module.claim_devices
            module.claim_devices = lambda job: claim(
                dataclasses.replace(job, resources=dataclasses.replace(job.resources, platform="cpu"))
            )

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder)
