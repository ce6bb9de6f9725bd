"""One file for each model family: its config, its parts, and its keys and tensors in `transformers`. No JAX here."""

from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.families.deepseek import DeepSeekConfig
from marin_assets.lm.families.gemma3 import Gemma3Config
from marin_assets.lm.families.gpt2 import Gpt2Config
from marin_assets.lm.families.grug import GrugConfig
from marin_assets.lm.families.llama import LlamaConfig
from marin_assets.lm.families.mistral import MistralConfig
from marin_assets.lm.families.olmo2 import Olmo2Config
from marin_assets.lm.families.qwen2 import Qwen2Config
from marin_assets.lm.families.qwen3 import Qwen3Config
from marin_assets.lm.families.qwen3_moe import Qwen3MoeConfig

FAMILIES: tuple[type[TransformerConfig], ...] = (
    LlamaConfig,
    Qwen2Config,
    Qwen3Config,
    GrugConfig,
    DeepSeekConfig,
    Gpt2Config,
    MistralConfig,
    Olmo2Config,
    Gemma3Config,
    Qwen3MoeConfig,
)
