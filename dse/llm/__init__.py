"""The modules of `dse/llm`."""
