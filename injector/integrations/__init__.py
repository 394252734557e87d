"""Callbacks that keep faults in a model while another library's trainer runs it.

- `callback`: the base class, which opens and closes an `inject` block.
- `huggingface`: `InjectionCallback`, for Hugging Face's `Trainer`.
- `lightning`: `LightningInjectionCallback`, for Lightning's `Trainer`.
"""
