"""Reading the files that users give, and writing ours without losing anyone's data.

Reading: `text.py` decodes bytes, `tables.py` splits the text into CSV rows, and `numerals.py` turns
cells into numbers.

Writing: `outputs.py` decides whether a command may replace a file, and `atomic.py` replaces it in
one step. `cache.py` keeps tools and builds between runs.
"""
