"""Statistical detectors, which follow one number a step and alarm when it changes.

In the order in which a value flows:

- `signals`: reads the number, such as the gradients' norm, from an optimizer.
- `baseline`: the level and noise that clean runs have at each step.
- `whitening`: removes drift and autocorrelation, which leaves a residual.
- `scores`: the statistics, which turn residuals into a score. A new statistic goes here.
- `published`: three statistics from a paper, which work on the raw value, for comparison.
- `detector`: `Detector`, which joins these parts and compares the score with a threshold.
- `calibration`: `calibrate`, which sets the threshold from clean runs.
"""
