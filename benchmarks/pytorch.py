"""A plain transformers and PyTorch training loop: `python pytorch.py nano|30m CORPUS TOKENIZER`."""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import tokenizers
import torch
import transformers

# Width, MLP, layers, sequence, batch, steps. Its steps all take the same time, so a few give the rate.
WORK = {"nano": (32, 128, 2, 512, 4, 16), "30m": (128, 448, 4, 1024, 8, 5)}

if __name__ == "__main__":
    work, corpus, folder = sys.argv[1:]
    width, mlp, layers, length, batch_size, steps = WORK[work]
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    texts = [json.loads(line)["text"] + "<|endoftext|>" for line in Path(corpus).read_text().splitlines()[:1000]]
    ids = torch.tensor(list(itertools.chain.from_iterable(each.ids for each in tokenizer.encode_batch(texts))))
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=length,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    seconds = []
    for batch in ids[: steps * batch_size * length].view(steps, batch_size, length):
        started = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(
        json.dumps(
            {"tokens_per_second": batch_size * length / statistics.median(seconds[2:]), "final_loss": loss.item()}
        )
    )
