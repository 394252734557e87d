"""The modules of `signatures_db/storage`."""
