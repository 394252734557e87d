"""Replay: a signature's errors, put into one tile of one layer in each active step."""
