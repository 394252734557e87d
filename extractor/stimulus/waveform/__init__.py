"""Take a design's input vectors from a VCD or FST waveform of the user's own testbench.

- `pieces.py`: recognises the file, and cuts it into small waveforms for the library pywellen.
- `interface.py`: lists the ports of a design, as a simulator would name them.
- `scopes.py`: finds the scope that has those ports, and the signal that holds each of their bits.
- `sampling.py`: turns those signals' changes into one sample for each clock cycle.
- `reader.py`: runs the steps above, in a process of its own.
- `check.py`: compares the recorded outputs with the netlist's.
- `recording.py`: makes the stimulus and its notes. The command line calls this module.
"""
