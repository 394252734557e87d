"""Emulates training in FP16, BF16 or FP8 on any device, by rounding around a model's matmuls.

- `handler.py`: `emulate`, which follows the model's calls, and picks the functions to round.
- `weight_products.py`: recognises a product with a weight outside torch's standard layers.
- `round_function.py`: rounds one function's operands and result, and their gradients.
"""
