"""The modules of `injector/recording`."""
