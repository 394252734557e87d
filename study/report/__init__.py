"""A study's report: one HTML file that opens with its findings and its curves.

- `breakdowns` counts and weighs groups of runs, and decides which are large enough to show.
- `findings` writes the three sentences that open the report and the summary in the terminal.
- `plots` draws a faulty run's curves beside its twins'.
- `page` gathers all of this from a study's folder, and fills in `report.html.jinja`.
"""
