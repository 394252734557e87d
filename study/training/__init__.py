"""Training one run in this process, with a fault or without.

- `job.py` describes the run that a worker is asked to train.
- `machines.py` chooses the device, and identifies how this machine rounds.
- `text.py` turns a text into windows of tokens for the built-in model.
- `gpt2.py` is the built-in training function. A user's own function can take its place.
- `training_run.py` has the public `TrainingRun`, whose steps a training function loops over. It
  restores the checkpoint, injects the fault and evaluates the model.
- `checkpoints.py` saves and restores the state that a faulty run starts from.
- `detector_log.py` logs the detectors' signals in each step, if the study scores detectors.
- `results.py` holds what a run logged, and reads and writes its file.
"""
