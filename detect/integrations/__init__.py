"""Callbacks that call `watch` from within a training library.

- `callback.py`: the part that all the callbacks share.
- `huggingface.py`: `WatchCallback`, for Hugging Face's `Trainer`.
- `lightning.py`: `LightningWatchCallback`, for Lightning's `Trainer`.
"""
