"""Models in the Hugging Face layout, `config.json` and safetensors, in both directions."""
