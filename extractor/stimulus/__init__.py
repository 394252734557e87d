"""The modules of `extractor/stimulus`."""
