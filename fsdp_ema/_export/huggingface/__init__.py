"""Model folders as transformers, diffusers and peft expect them."""
