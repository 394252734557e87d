"""The modules of `extractor/user_design`."""
