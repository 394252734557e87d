"""Reading the files that users give, and writing ours without losing anyone's data.

Reading: `text` decodes bytes, `tables` splits the text into CSV rows, and `numerals` turns cells
into numbers.

Writing: `outputs` decides whether a command may replace a file, and `atomic` replaces it in one
step. `cache` keeps tools and builds between runs.
"""
