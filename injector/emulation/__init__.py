"""Emulates training in FP16, BF16 or FP8 on any device, by rounding around a model's matmuls.

- `handler`: `emulate`, which follows the model's calls, and picks the functions to round.
- `weight_products`: recognises a product with a weight outside torch's standard layers.
- `round_function`: rounds one function's operands and result, and their gradients.
"""
