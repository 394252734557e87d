"""What the reports of studies, databases and design searches share.

`pages.py` fills an HTML template and styles it with `page.css`. `plots.py` holds the colours, and
saves pictures. `spelling.py` writes percentages for people.
"""
