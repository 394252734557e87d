"""Finding the resets of a user's design, so that a generated stimulus can pulse them.

A reset that was driven with random bits would clear the design in half of all cycles, and we would
misjudge how often each fault corrupts an output. The modules, in the order in which data flows:

    names      says what a port's name suggests
    detection  weighs the name against what the port does to the flip-flops
    doubts     stops and asks the user where the evidence is unclear
"""
