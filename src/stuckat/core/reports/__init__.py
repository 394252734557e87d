"""What the reports of studies, databases and design searches share.

`pages` fills an HTML template and styles it with `page.css`, `plots` holds the colours and the
saving of pictures, and `spelling` writes percentages for people.
"""
