"""The modules of `detect/integrations`."""
