"""The modules of `injector/emulation`."""
