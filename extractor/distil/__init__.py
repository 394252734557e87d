"""The modules of `extractor/distil`."""
