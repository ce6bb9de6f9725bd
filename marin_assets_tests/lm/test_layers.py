"""`marin_assets.layers`, and the check that a user's model is causal."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import CustomModel, MarinError, layers
from marin_assets.lm.any_model import create_model
from marin_assets.lm.attention import AttentionCall
from marin_assets.lm.custom import attention_calls
from marin_assets.lm.sharding import Runtime
from marin_assets.training.causality import find_leaks
from marin_assets_tests.lm import examples
from marin_assets_tests.lm.examples import VOCAB, lowered_step, make_trainer, trainer_config


@pytest.mark.parametrize("window", [None, 5])
def test_the_layers_compute_what_pytorch_does(window):
    import torch
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

    generator = np.random.default_rng(0)
    query, key, value = (generator.normal(size=(2, 300, heads, 8)).astype(np.float32) for heads in (4, 2, 2))
    gain, segments = generator.normal(size=8).astype(np.float32), np.cumsum(generator.random((2, 300)) < 0.02, axis=1)

    @jax.jit
    def ours(query, key, value):
        query, key = (layers.rope(layers.rms_norm(x, gain), theta=500) for x in (query, key))
        return layers.attention(query, key, value, segments, sliding_window=window)

    heads = [torch.tensor(x).transpose(1, 2) for x in (query, key, value)]
    normed = [torch.nn.functional.rms_norm(x, [8], torch.tensor(gain), 1e-5) for x in heads[:2]]
    rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=8, rope_parameters={"rope_theta": 500.0}))
    rotated = apply_rotary_pos_emb(*normed, *rotary(heads[0], torch.arange(300)[None]))
    mask = torch.tensor(segments[:, None, :, None] == segments[:, None, None]).tril().triu(1 - (window or 300))
    theirs = torch.nn.functional.scaled_dot_product_attention(*rotated, heads[2], mask, enable_gqa=True)
    np.testing.assert_allclose(ours(query, key, value), theirs.transpose(1, 2), atol=1e-4)


def test_arrays_of_another_layout_are_explained():
    heads_first, segments = jnp.zeros((2, 4, 16, 8)), jnp.zeros((2, 16), int)
    with pytest.raises(MarinError, match=r"query \[batch, seq, heads, size\].*It got \(2, 4, 16, 8\)"):
        layers.attention(heads_first, heads_first, heads_first, segments)
    with pytest.raises(MarinError, match=r"rope takes .* It got \(2, 16\)"):
        layers.rope(segments)


class JittedAttender(examples.Attender):
    def __call__(self, tokens, segments):
        return jitted_call(self, tokens, segments)


jitted_call = jax.jit(examples.Attender.__call__)


def test_a_users_attention_gets_the_runs_fused_kernel_inside_a_jit_of_their_own_too():
    config = trainer_config(model=CustomModel(JittedAttender), seq_len=128)
    assert attention_calls(config.model, VOCAB, (4, 128), jnp.float32) == {
        AttentionCall(128, 4, 4, np.dtype("float32"))
    }
    assert attention_calls(CustomModel(examples.Bigram), VOCAB, (4, 128), jnp.float32) == set()
    with jax.numpy_rank_promotion("allow"):
        assert lowered_step(config, Runtime(platform="tpu", attention="splash")).as_text().count("tpu_custom_call") >= 3


@pytest.mark.parametrize(
    ("flaw", "bos_id", "precision", "leaks"),
    [
        (None, None, "f32", set()),
        (None, 1, "bf16", set()),
        ("no segments", 1, "bf16", {"other documents"}),
        ("faint next token", None, "bf16", {"later tokens"}),
        ("next token", None, "f32", {"later tokens"}),
        ("mean of the batch", None, "f32", {"other documents"}),
        ("mean of the sequence", None, "f32", {"later tokens", "other documents"}),
    ],
)
def test_what_a_model_can_see_is_found_behind_weights_that_start_at_zero(flaw, bos_id, precision, leaks):
    config = trainer_config(model=CustomModel(examples.Attender, {"flaw": flaw}), precision=precision)
    tokenizer = types.SimpleNamespace(vocab_size=VOCAB, bos_id=bos_id, eos_id=0, start_id=bos_id or 0)
    trainer, model = (
        make_trainer(config, Runtime(precision=precision)),
        create_model(config.model, VOCAB, jax.random.key(0)),
    )
    assert find_leaks(trainer, model, tokenizer, looks_ahead=False) == set()
    assert find_leaks(trainer, model, tokenizer, looks_ahead=True) == leaks


class Recurrent(examples.Table):
    """It runs only in bf16, and masks a logit."""

    def __call__(self, tokens, segments):
        logits = self.logits[jnp.roll(tokens, -1, axis=1)]
        first = jnp.zeros_like(logits[:, 0], jnp.bfloat16)
        totals = jax.lax.scan(lambda total, x: (total + x, total + x), first, logits.swapaxes(0, 1))[1]
        return totals.swapaxes(0, 1).at[..., 0].set(-1e4)


def test_a_model_that_insists_on_bf16_and_has_a_masked_logit_is_checked_too():
    config = trainer_config(model=CustomModel(Recurrent), precision="bf16")
    tokenizer = types.SimpleNamespace(vocab_size=VOCAB, bos_id=None, eos_id=0, start_id=0)
    trainer, model = (
        make_trainer(config, Runtime(precision="bf16")),
        create_model(config.model, VOCAB, jax.random.key(0)),
    )
    assert find_leaks(trainer, model, tokenizer, looks_ahead=True) == {"later tokens", "other documents"}
