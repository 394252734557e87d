"""`stuckat db report`: one self-contained HTML page on which to browse a signature database.

`stages.py` ranks each unit's RTL stages and counts the bits that their faults flip. `page.py` puts
that into `report.html.jinja`, with the list of signatures, which `filter.js` filters in the
browser. `safety.py` has the wording of the safety metrics, which the terminal shares.
"""
