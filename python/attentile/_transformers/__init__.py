"""The attention and mask functions for Hugging Face transformers, which is imported on demand."""

NAME = "attentile"
# Some releases want the prefix for continuous batching. The two names mean the same.
NAMES = (NAME, f"paged|{NAME}")
