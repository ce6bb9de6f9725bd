"""What the JSON files beside a `tokenizer.json` declare, read as `transformers` reads them, without importing it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from marin_assets import storage
from marin_assets.errors import MarinError

Token = dict[str, Any]
"""The arguments of a `tokenizers.AddedToken`."""

ADDED_TOKENS_FILE = "added_tokens.json"
SAVED_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}
"""What each tokenizer_config.json of ours starts with."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that the vocabulary lacks get their ids in this order.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SAVED_NAMES = ("bos_token", "pad_token")

# Each has the value with which it changes nothing.
_DECODING_RULES = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "num_beams", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}
_SAMPLING_RULES = {"top_k": 0, "min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


def parse_file(path: str | None, label: str, parse: Callable[[str], Any]) -> Any:
    """None for a file that is absent."""
    if path is None:
        return None
    content = storage.read_bytes(path)
    try:
        return parse(content.decode(json.detect_encoding(content)))
    except Exception as error:  # The tokenizers library raises bare `Exception`s.
        raise MarinError(f"the tokenizer {label} has an unreadable {path.rpartition('/')[2]}: {error}") from error


@dataclass(frozen=True)
class Declarations:
    label: str
    tokenizer_config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    config: dict[str, Any]
    generation_config: dict[str, Any]
    template_file: str | None
    added_tokens: dict[str, Any] = field(default_factory=dict)
    """Ids by token. `added_tokens_decoder` has replaced this file, which is read only without that."""

    @classmethod
    def load(cls, locate: Callable[[str], str | None], label: str) -> "Declarations":
        def read(name: str) -> dict[str, Any]:
            return parse_file(locate(name), label, lambda text: dict(json.loads(text))) or {}

        names = ("tokenizer_config", "special_tokens_map", "config", "generation_config")
        contents = {name: read(f"{name}.json") for name in names}
        if "added_tokens_decoder" not in contents["tokenizer_config"]:
            contents["added_tokens"] = read(ADDED_TOKENS_FILE)
        return cls(label, **contents, template_file=parse_file(locate("chat_template.jinja"), label, str))

    @cached_property
    def _merged(self) -> dict[str, Any]:
        """`added_tokens_decoder` has replaced special_tokens_map.json, which has the last word in older folders."""
        ours, older = self.tokenizer_config, self.special_tokens_map
        if "added_tokens_decoder" not in ours:
            return ours | {name: value for name, value in older.items() if value}
        return ours | {name: ours.get(name) or older.get(name) for name in ("eos_token", *_SAVED_NAMES)}

    @property
    def chat_template(self) -> Any:
        """A template, or a list of named ones."""
        return self.template_file or self._merged.get("chat_template")

    @cached_property
    def named_tokens(self) -> dict[str, Token]:
        """Such as `bos_token`, or a model's own `image_token`."""
        extra = self._merged.get("extra_special_tokens")
        own = {name: value for name, value in self._merged.items() if isinstance(value, str | dict)}
        named = {name: self._merged.get(name) for name in _STANDARD_NAMES}
        named |= {name: value for name, value in own.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {name: self._token(value, special=True) for name, value in named.items() if value}

    def settings(self) -> dict[str, Any]:
        """What a saved copy must repeat: the chat template, and the tokens that it or we ask for by name."""
        template = self.chat_template
        words = set(re.findall(r"\w+", " ".join(templates_by_name(template).values()))) - {"eos_token"}
        names = [*_SAVED_NAMES, *sorted(words)]
        settings = {name: self.named_tokens[name]["content"] for name in names if name in self.named_tokens}
        return settings | ({"chat_template": template} if template else {})

    def tokens_to_add(self, present: Sequence[Mapping[str, Any]]) -> list[Token]:
        """The declared tokens that the `added_tokens` of tokenizer.json lack or have with other flags, in order."""
        known = {token["content"]: self._token(token) for token in present}
        is_listed = "added_tokens_decoder" in self._merged
        listed = self._listed_tokens() if is_listed else [*known.values(), *self.older_tokens(present)]
        named = {token["content"]: token for token in self._special_tokens()}
        tokens = {
            token["content"]: token | {"special": token["special"] or token["content"] in named} for token in listed
        }
        for token in [*named.values(), *self._unnamed_tokens(self._merged)]:
            if token["content"] not in known and token["content"] != self.eos_token:
                tokens.setdefault(token["content"], token)
        return [token for content, token in tokens.items() if known.get(content) != token]

    def older_tokens(self, present: Sequence[Mapping[str, Any]]) -> list[Token]:
        """Those of added_tokens.json whose text and id the `added_tokens` of tokenizer.json do not have."""
        if not all(isinstance(id_, int) for id_ in self.added_tokens.values()):
            raise MarinError(f"the tokenizer {self.label} has an {ADDED_TOKENS_FILE} that maps no tokens to ids")
        taken = {token[key] for token in present for key in ("id", "content")}
        new = sorted((id_, text) for text, id_ in self.added_tokens.items() if taken.isdisjoint((id_, text)))
        unnamed = self._unnamed_tokens(self.tokenizer_config)
        special = {token["content"] for token in [*self.named_tokens.values(), *unnamed]}
        return [self._token(text, special=text in special) for _, text in new]

    def _unnamed_tokens(self, config: Mapping[str, Any]) -> list[Token]:
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        return [self._token(value, special=True) for value in extra if value] if isinstance(extra, list) else []

    def _listed_tokens(self) -> list[Token]:
        listed = self._merged["added_tokens_decoder"] or {}
        if not isinstance(listed, dict) or not all(map(str.isdecimal, listed)):
            raise MarinError(f"the tokenizer {self.label} has an added_tokens_decoder that maps no ids to tokens")
        return [self._token(listed[id_]) for id_ in sorted(listed, key=int)]

    def _special_tokens(self) -> list[Token]:
        """The named ones, but for the EOS, which `Tokenizer` makes special."""
        # A token cache's own copy must keep the ids that the cache was written with.
        is_ours = all(self.tokenizer_config.get(name) == value for name, value in SAVED_SETTINGS.items())
        return [
            token
            for name, token in self.named_tokens.items()
            if token["content"] != self.eos_token and not (is_ours and name in _SAVED_NAMES)
        ]

    def _token(self, value: Any, *, special: bool = False) -> Token:
        given = value if isinstance(value, Mapping) else {"content": value}
        if not isinstance(given.get("content"), str):
            raise MarinError(f"the tokenizer {self.label} declares the token {value!r}, which has no text")
        special = special or bool(given.get("special"))
        flags = {flag: bool(given.get(flag, flag == "normalized" and not special)) for flag in _FLAGS}
        return {"content": given["content"], **flags, "special": special}

    @property
    def eos_token(self) -> str | None:
        return self.named_tokens.get("eos_token", {}).get("content")

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which `transformers` ends a generated text."""
        return eos_ids(self.generation_config) or eos_ids(self.config)

    def unapplied_rules(self, *, is_sampling: bool) -> list[str]:
        """The model's own rules for choosing tokens, which `transformers` follows and we do not."""
        stored = self.generation_config or self.config
        rules = _DECODING_RULES | (_SAMPLING_RULES if is_sampling else {})
        return [f"{name}={stored[name]}" for name, idle in rules.items() if stored.get(name) not in (None, [], idle)]


def eos_ids(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if isinstance(id_, int) and id_ >= 0]


def templates_by_name(template: Any) -> dict[str, str]:
    if isinstance(template, list):
        return {each.get("name"): each.get("template", "") for each in template}
    return template if isinstance(template, dict) else {"default": template} if template else {}
