"""Callbacks that keep faults in a model while another library trains it."""
