"""The modules of `signatures_db/analysis`."""
