"""Sphinx's settings for the manual. `make docs` builds it, and fails on any broken link."""

from importlib.metadata import version as installed_version

project = "stuckat"
release = installed_version("stuckat")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
html_theme = "furo"
html_title = f"stuckat {release}"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 4  # give headings the anchors that GitHub gives them
smartquotes = False  # or "--force" would get a dash
default_role = "code"  # docstrings mark code with single backticks, as Markdown does

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
