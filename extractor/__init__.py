"""Stimulus and fault campaigns, distilled into signatures."""
