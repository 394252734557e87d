"""Training one run in this process, with a fault or without.

- `job` describes the run that a worker is asked to train.
- `machines` chooses the device, and identifies how this machine rounds.
- `text` turns a text into windows of tokens for the built-in model.
- `gpt2` is the built-in training function. A user's own function can take its place.
- `training_run` is the public `TrainingRun`, which a training function loops over. It restores
  the checkpoint, injects the fault and evaluates the model.
- `checkpoints` saves and restores the state that a faulty run starts from.
- `detector_log` logs the detectors' signals in each step, if the study scores detectors.
- `results` holds what a run logged, and reads and writes its file.
"""
