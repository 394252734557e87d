"""Callbacks that keep faults in a model while another library's trainer runs it.

- `callback.py`: the base class, which opens and closes an `inject` block.
- `huggingface.py`: `InjectionCallback`, for Hugging Face's `Trainer`.
- `lightning.py`: `LightningInjectionCallback`, for Lightning's `Trainer`.
"""
