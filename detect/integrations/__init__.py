"""Callbacks that call `watch` from within a training library.

- `callback`: the part that all the callbacks share.
- `huggingface`: `WatchCallback`, for Hugging Face's `Trainer`.
- `lightning`: `LightningWatchCallback`, for Lightning's `Trainer`.
"""
