"""The modules of `signatures_db/export`."""
