"""Design-space exploration: find GPU designs that are faster, smaller and safer than the A100.

This is the last stage of the pipeline. It takes signatures from the database, and the harm that
faults did from studies, and weighs a design's silent corruption beside its speed and area. The
`stuckat dse` commands are its only public surface. In the order in which data flows:

- `gpu`: a model of a GPU's area, and of its time for one transformer layer.
- `reliability`: a design's risk of harmful silent corruption.
- `design`: the parameters of a design, and its evaluation by those two.
- `search`: the loop that evaluates designs, its goal, its log, and the baseline methods.
- `lumina`: the default method of search, which reasons from bottlenecks.
- `llm`: the client for a language model, which may advise that method.
- `report`: the HTML report on a search.
- `research`: experiments that score the methods of search, and language models.
"""
