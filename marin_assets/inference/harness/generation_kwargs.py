"""A task's `generation_kwargs` as our settings."""

from collections.abc import Mapping
from typing import Any

from marin_assets.errors import MarinError
from marin_assets.inference.config import SamplingSettings

_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "top_k": 0}


def sampling_settings(given: Mapping[str, Any]) -> SamplingSettings:
    from lm_eval.models.utils import normalize_gen_kwargs

    options = dict(normalize_gen_kwargs(dict(given)))
    is_random, temperature, top_p = options.pop("do_sample"), options.pop("temperature", 1), options.pop("top_p", 1)
    stop, max_tokens = [text for text in options.pop("until", ()) if text], options.pop("max_gen_toks")
    for name, value in options.items():
        if value != _WITHOUT_EFFECT.get(name) and (is_random or name != "top_k"):
            raise MarinError(f"a task's generation_kwargs has {name}={value!r}, which is not supported")
    return SamplingSettings(max_tokens=max_tokens, temperature=temperature * is_random, top_p=top_p, stop=stop)
