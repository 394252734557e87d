"""A study's report: one HTML file that opens with its findings and its curves.

- `breakdowns.py` counts the outcomes in groups of runs, and decides which groups are large enough
  to show.
- `findings.py` writes the three sentences that open the report. The terminal shows them too.
- `plots.py` draws a faulty run's curves beside those of the same training without the fault.
- `page.py` gathers all of this from a study's folder, and fills in `report.html.jinja`.
"""
