"""Statistical detectors, which get one number in each step and alarm when its behaviour changes.

In the order in which a value flows:

- `signals.py`: reads the number, such as the gradients' norm, from an optimizer.
- `baseline.py`: the usual value and noise of that number at each step of fault-free (clean) runs.
- `whitening.py`: removes drift and autocorrelation, which leaves a residual: the part of the number
  that could not be predicted.
- `scores.py`: the statistics, which turn residuals into a score. A new statistic goes here.
- `envelope.py`: without clean runs, keeps the score low while the number stays in its usual range.
- `published.py`: three statistics from a paper, which work on the raw value, for comparison.
- `scoring.py`: the compiled loop that runs a statistic, written with the numbers of `compiled.py`.
- `detector.py`: `Detector`, which joins these parts and compares the score with a threshold.
- `calibration.py`: `calibrate`, which sets the threshold from clean runs.
"""
