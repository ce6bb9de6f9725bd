"""Kyutai's Mimi codec, which turns sound into 12.5 frames of codes a second."""

import os
from collections.abc import Callable

import numpy as np
import torch
import transformers

from marin_assets import storage
from marin_assets.errors import MarinError

_FILES = ("config.json", "model.safetensors")


class Mimi:
    def __init__(self, locate: Callable[[str], str | None], label: str, device: str, scratch: str) -> None:
        paths = [locate(name) for name in _FILES]
        if not all(paths):
            raise MarinError(f"{label} has no {_FILES[paths.index(None)]}")
        if device != "cpu" and not torch.cuda.is_available():
            raise MarinError("it asks for a GPU, and PyTorch finds none")
        for name, path in zip(_FILES, map(str, paths), strict=True):
            (os.symlink if storage.is_local(path) else storage.copy_file)(path, os.path.join(scratch, name))
        # The sums must not depend on the machine's cores. Processes use those, and may be forked from this one.
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False
        transformers.logging.disable_progress_bar()
        model, loading = transformers.MimiModel.from_pretrained(scratch, dtype=torch.float32, output_loading_info=True)
        if missing := sorted(loading["missing_keys"]):
            raise MarinError(f"{label} lacks the weights {missing[0]}")
        self._model, self.rate = model.to(device), model.config.sampling_rate

    def encode(self, samples: np.ndarray, codebooks: int) -> np.ndarray:
        """Codes by frame and codebook. A clip goes through alone: even masked padding would change its last frame."""
        with torch.inference_mode():
            clip = torch.from_numpy(samples).to(self._model.device)[None, None]
            return self._model.encode(clip, num_quantizers=codebooks).audio_codes[0].T.cpu().numpy()
