"""Design-space exploration: find GPU designs that are faster, smaller and safer than the A100.

This is the last stage of the pipeline. It weighs a design's risk of silent corruption beside its
speed and area. That risk comes from the signature database, which records the errors that each
fault causes, and from training studies, which show how often faults do harm. The `stuckat dse`
commands are the package's only public interface. Its contents, in the order in which data flows:

- `gpu/`: a model of a GPU's area, and of its time for one transformer layer.
- `reliability/`: a design's risk of harmful silent corruption.
- `design/`: the parameters of a design, and its evaluation with `gpu/` and `reliability/`.
- `search/`: the loop that evaluates designs, its goal, its log, and the baseline methods.
- `lumina/`: the default method of search, which reasons from bottlenecks.
- `llm/`: the client for a language model, which may advise the `lumina` method.
- `report.py`: the HTML report on a search.
- `research/`: experiments that score the methods of search, and language models.
"""
