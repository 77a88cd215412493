"""Softmax attention: dense, packed and cached, and merging its parts."""
