"""Model and optimizer configs. A default here never changes: fields left at theirs are not in fingerprints."""

from dataclasses import dataclass

from marin_assets.errors import ConfigError
from marin_assets.fields import check_choice, check_integers, check_numbers, reject


@dataclass(frozen=True)
class LlamaConfig:
    """The shape of a Llama. The vocabulary size comes from the data's tokenizer."""

    max_seq_len: int
    hidden_dim: int
    intermediate_dim: int
    num_heads: int
    num_kv_heads: int
    num_layers: int
    rope_theta: float = 10_000.0
    layer_norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_integers(self, "max_seq_len", "hidden_dim", "intermediate_dim", "num_heads", "num_kv_heads", "num_layers")
        check_numbers(self, "rope_theta", "layer_norm_epsilon")
        if self.hidden_dim % (2 * self.num_heads):
            reject("hidden_dim", self.hidden_dim, f"an even multiple of num_heads={self.num_heads}")
        if self.num_heads % self.num_kv_heads:
            reject("num_kv_heads", self.num_kv_heads, f"a divisor of num_heads={self.num_heads}")

    @property
    def head_dim(self) -> int:
        return self.hidden_dim // self.num_heads


llama_nano = LlamaConfig(512, 32, 128, num_heads=2, num_kv_heads=2, num_layers=2)
llama_30m = LlamaConfig(1024, 128, 448, num_heads=2, num_kv_heads=2, num_layers=4)


@dataclass(frozen=True, kw_only=True)
class AdamConfig:
    """AdamW with a linear warm-up and a cosine decay. Norms and embeddings get no weight decay."""

    learning_rate: float = 6e-4
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    warmup: float = 0.01
    """A number of steps, or below 1 a share of the run."""
    min_lr_ratio: float = 0.1

    def __post_init__(self) -> None:
        check_numbers(self, "learning_rate", "epsilon")
        check_numbers(self, "max_grad_norm", optional=True)
        check_numbers(self, "weight_decay", "warmup", "min_lr_ratio", zero=True)
        check_numbers(self, "beta1", "beta2", zero=True, below=1)
        if self.min_lr_ratio > 1:
            reject("min_lr_ratio", self.min_lr_ratio, "at most 1")
        if self.warmup > 1 and not self.warmup.is_integer():
            reject("warmup", self.warmup, "a whole number of steps, or a share below 1")


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """What the training loop needs to know."""

    model: LlamaConfig
    optimizer: AdamConfig
    batch_size: int
    seq_len: int
    num_train_steps: int
    z_loss_weight: float | None = None
    seed: int = 0
    microbatch_size: int | None = None
    precision: str = "f32"

    def __post_init__(self) -> None:
        if not isinstance(self.model, LlamaConfig):
            reject("model", self.model, "a LlamaConfig, such as llama_nano")
        if not isinstance(self.optimizer, AdamConfig):
            reject("optimizer", self.optimizer, "an AdamConfig")
        check_integers(self, "batch_size", "seq_len", "num_train_steps")
        check_integers(self, "seed", minimum=0)
        check_integers(self, "microbatch_size", optional=True)
        check_numbers(self, "z_loss_weight", zero=True, optional=True)
        check_choice(self, "precision", ("f32", "bf16"))
        if self.seed >= 1 << 32:
            reject("seed", self.seed, "below 2**32")
        if self.seq_len > self.model.max_seq_len:
            raise ConfigError(f"seq_len={self.seq_len} is more than the model's max_seq_len={self.model.max_seq_len}")
        if self.batch_size % (self.microbatch_size or 1):
            reject("microbatch_size", self.microbatch_size, f"a divisor of batch_size={self.batch_size}")
