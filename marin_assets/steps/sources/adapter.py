"""A model's folder or Hub repository as a source. If it is a PEFT adapter, the source takes in its base as well.

Only looking tells whether it is one, so the two share a state. Its identity is the adapter's, then `RESTS_ON`, and then
a folder's hash or `ID@COMMIT`. Two folders are listed from the one above both, so that a cluster is sent both.
"""

import itertools
import posixpath
import re
from dataclasses import dataclass
from functools import partial

from marin_assets import storage
from marin_assets.artifacts.graph.sources import RESTS_ON, FileSource, SourceState, observe_files
from marin_assets.errors import MarinError, Unavailable
from marin_assets.inference.model_files import HF_FOLDER, ModelFiles
from marin_assets.lm.hf.peft_config import ADAPTER_CONFIG, WHOLE_WEIGHTS, AdapterConfig, is_adapter
from marin_assets.steps.sources.hub import HubSource, is_commit, is_repository_id
from marin_assets.steps.sources.tokenizer_files import TokenizerFiles
from marin_assets.storage.stamps import FileHashes
from marin_assets.url_credentials import redact_url

_WANTED = "config.json or safetensors"


def may_be_on_hub(base: str) -> bool:
    """Old models such as `gpt2` are also known without their owner."""
    return is_repository_id(base) or re.fullmatch(r"\w[\w.-]*", base, re.ASCII) is not None


def _base_folder(config: AdapterConfig, label: str) -> str | None:
    """None for a base on the Hub. As in PEFT, a relative path starts from the working directory."""
    base = config.base_model_name_or_path
    folder = storage.absolute(base)
    if may_be_on_hub(base) and (config.revision or not storage.is_folder(folder)):
        return None
    folder = storage.locate(folder, HF_FOLDER) or folder
    if is_adapter(partial(storage.locate, folder)):
        raise MarinError(f"the base of the adapter {label} is an adapter too. Merge that one with PEFT first.")
    if not any(storage.locate(folder, name) for name in WHOLE_WEIGHTS):
        raise Unavailable(
            f"the adapter {label} needs its base {redact_url(base)}, and {redact_url(folder)} holds no safetensors "
            f"model. Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return folder


def _pin(config: AdapterConfig, label: str, known: SourceState | None = None) -> str:
    """`ID@COMMIT` of a base on the Hub. It is the one in `known`, if that has the same base."""
    base = config.base_model_name_or_path
    if known and (pin := known.identity.partition(RESTS_ON)[2]).startswith(f"{base}@"):
        return pin
    try:
        return f"{base}@{HubSource(base, 'model', config.revision).observe(None, False).identity}"
    except Unavailable as error:
        raise type(error)(f"the adapter {label} needs its base, and {error}") from error


def _common_folder(first: str, second: str, label: str) -> str:
    pairs = zip(first.split("/"), second.split("/"), strict=False)
    parts = [part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if len(parts) < (1 if storage.is_local(first) else 3):
        raise MarinError(f"the adapter {label} and its base's folder must both be on this machine, or in one bucket")
    return "/".join(parts) or "/"


@dataclass(frozen=True)
class ModelFolder(FileSource):
    @classmethod
    def at(cls, folder: str) -> "ModelFolder":
        return cls(folder, TokenizerFiles(folder, (HF_FOLDER,), with_weights=True), _WANTED)

    def observe(self, known: SourceState | None, pinned: bool, hashes: FileHashes | None = None) -> SourceState:
        own = self.observe_own(known, pinned, hashes)
        if ADAPTER_CONFIG not in own.files:
            return own
        try:
            return self._with_base(own, known, pinned, hashes)
        except (Unavailable, OSError) as error:
            if known and known.identity.partition(RESTS_ON)[0] not in ("", own.identity):
                raise MarinError(f"{self.label} has changed, and {error}") from error
            raise error if isinstance(error, Unavailable) else Unavailable(redact_url(str(error))) from None

    def observe_own(self, known: SourceState | None, pinned: bool, hashes: FileHashes | None = None) -> SourceState:
        """The folder alone, without an adapter's base."""
        return super().observe(_part_of(known, storage.absolute(self.pattern)), pinned, hashes)

    def _with_base(
        self, own: SourceState, known: SourceState | None, pinned: bool, hashes: FileHashes | None
    ) -> SourceState:
        config = AdapterConfig.read(storage.join(own.location, ADAPTER_CONFIG), self.label)
        if (folder := _base_folder(config, self.label)) is None:
            pin = _pin(config, self.label, known if pinned else None)
            return SourceState(own.identity + RESTS_ON + pin, own.location, own.files)
        root = _common_folder(own.location, folder, self.label)
        names = FileSource(folder, TokenizerFiles(folder, (), with_weights=True)).find()[1]
        base = observe_files(folder, names, _part_of(known, folder), hashes)
        files = {
            storage.join(state.location, name).removeprefix(storage.join(root) + "/"): file
            for state in (own, base)
            for name, file in state.files.items()
        }
        return SourceState(own.identity + RESTS_ON + base.identity, root, files)


def _part_of(known: SourceState | None, folder: str) -> SourceState | None:
    """What is known of one of the two folders, so that its files are not hashed again."""
    if known is None or RESTS_ON not in known.identity:
        return known
    files = zip(known.paths(), known.files.values(), strict=True)
    return SourceState("", folder, {posixpath.basename(p): file for p, file in files if posixpath.dirname(p) == folder})


@dataclass(frozen=True)
class HubModel(HubSource):
    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        if pinned and known:
            return known
        from marin_assets.data.hub import Repository

        info = Repository(self.id, "model", self.revision).info()
        repository = Repository(self.id, "model", info.sha)
        if not is_adapter(repository.names(info).__contains__):
            return SourceState(info.sha)
        config = AdapterConfig.read(repository.cached_file(ADAPTER_CONFIG), self.id)
        if not may_be_on_hub(config.base_model_name_or_path):
            raise MarinError(
                f"the adapter {self.id} has the base {config.base_model_name_or_path!r}, which is not on the Hub. "
                f"Download the adapter, and correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        try:
            return SourceState(info.sha + RESTS_ON + _pin(config, self.id))
        except Unavailable as error:
            if known and known.identity.partition(RESTS_ON)[0] != info.sha:
                raise MarinError(f"{self.id} has changed, and {error}") from error
            raise


def files_of(state: SourceState, label: str) -> ModelFiles:
    """The model that `ModelFolder` or `HubModel` observed. The label of the second is its id."""
    own, _, base = state.identity.partition(RESTS_ON)
    if not base:
        return ModelFiles.in_folder(state.location, label) if state.files else ModelFiles.on_hub(label, own)

    def folder_with(*names: str) -> ModelFiles:
        folder = next(posixpath.dirname(path) for path in state.paths() if posixpath.basename(path) in names)
        return ModelFiles(label, partial(storage.locate, folder))

    adapter = folder_with(ADAPTER_CONFIG) if state.files else ModelFiles.on_hub(label, own)
    repository, _, commit = base.rpartition("@")
    if repository:
        return adapter.merged_into(ModelFiles.on_hub(repository, commit), commit)
    return adapter.merged_into(folder_with(*WHOLE_WEIGHTS), None)


def files_in_artifact(folder: str, label: str) -> ModelFiles:
    files = ModelFiles.in_folder(folder, label)
    if not is_adapter(files.locate):
        return files
    base, commit = pinned_base(files)
    return files.merged_into(ModelFiles.on_hub(base, commit), commit)


def pinned_base(adapter: ModelFiles) -> tuple[str, str]:
    """Its id and commit. An input's record says nothing of an adapter's base, so that must be unable to change."""
    config = AdapterConfig.read(adapter.locate(ADAPTER_CONFIG), label := adapter.label)
    base, commit = config.base_model_name_or_path, config.revision
    if not (may_be_on_hub(base) and commit and is_commit(commit)):
        raise MarinError(
            f"{label} is an adapter, and a change to its base {redact_url(base)} would go unnoticed. Pass its folder "
            f"or Hub id in place of the handle, or name a base on the Hub and its commit in {ADAPTER_CONFIG}."
        )
    return base, commit


def with_current_base(adapter: ModelFiles) -> ModelFiles:
    config = AdapterConfig.read(adapter.locate(ADAPTER_CONFIG), adapter.label)
    if folder := _base_folder(config, adapter.label):
        return adapter.merged_into(ModelFiles.in_folder(folder, folder), None)
    repository, _, commit = _pin(config, adapter.label).rpartition("@")
    return adapter.merged_into(ModelFiles.on_hub(repository, commit), commit)
