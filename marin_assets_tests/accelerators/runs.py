"""Large runs, as an experiment. RUNS names those that `build` returns."""

import dataclasses
import os

from marin_assets import (
    DeepSeekConfig,
    LoraConfig,
    MeshConfig,
    MuonConfig,
    ResourceConfig,
    llama_8b,
    tokenized,
    tokenized_chats,
    tokenized_preferences,
    train_dpo,
    train_grpo,
    train_lm,
)

HUB_MODEL, FOLDER = "lab/llama-8b", "./llama-8b"
SPARSE_16B = DeepSeekConfig(
    4096, 2048, 11264, 16, 16, 27, head_dim=128, rope_dim=64, kv_rank=512,
    num_experts=64, experts_per_token=6, expert_dim=1408, num_shared_experts=2,
)  # fmt: skip
"""Moonlight's shape."""


def h100s(hosts):
    return ResourceConfig.with_gpu("H100", 8, replicas=hosts)


def pretraining(name, resources, batch_size, model=llama_8b, seq_len=None, **options):
    model = dataclasses.replace(model, max_seq_len=seq_len or model.max_seq_len)
    text = tokenized("tokenized/text", "lab/text", HUB_MODEL, "dev")
    settings = {"batch_size": batch_size, "num_train_steps": 1000, "precision": "bf16", "resources": resources}
    return train_lm(name, "dev", model=model, datasets={text: 1}, **settings | options)


def length(completion, example):
    return len(completion)


def large_runs():
    tuning = {"init_from": FOLDER, "num_train_steps": 100, "precision": "bf16", "resources": h100s(1)}
    chats = {"datasets": {tokenized_chats("tokenized/chats", "lab/chats", HUB_MODEL, "dev"): 1}, "seq_len": 4096}
    pairs = tokenized_preferences("tokenized/pairs", "lab/pairs", HUB_MODEL, "dev")
    shallow, split = dataclasses.replace(SPARSE_16B, num_layers=4), MeshConfig(expert=4, sequence=2)
    runs = [
        pretraining("sparse", h100s(1), 32, SPARSE_16B),
        pretraining("adam", h100s(32), 1024),
        pretraining("muon", h100s(32), 1024, optimizer=MuonConfig()),
        pretraining("long", h100s(4), 32, seq_len=32768),
        pretraining("new-axes", h100s(2), 8, shallow, seq_len=32768, mesh=split),
        pretraining("tpu", ResourceConfig.with_tpu("v6e-64", slice_count=2), 256, SPARSE_16B, mesh=split),
        train_lm("sft", "dev", batch_size=32, **chats, **tuning | {"init_from": HUB_MODEL}),
        train_lm("lora", "dev", batch_size=32, lora=LoraConfig(), **chats, **tuning),
        train_dpo("dpo", "dev", preferences=pairs, batch_size=32, **tuning),
        train_grpo("grpo", "dev", prompts="lab/sums", reward=length, batch_size=16, kl_weight=0.1, **tuning),
    ]
    return {run.name: run for run in runs}


def build():
    return [large_runs()[name] for name in os.environ["RUNS"].split()]
