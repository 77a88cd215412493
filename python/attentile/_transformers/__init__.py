"""The attention and mask functions for Hugging Face transformers, which is imported on demand."""

NAME = "attentile"
