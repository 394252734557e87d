"""A GPU design's risk of silent corruption that harms training, which is the objective `sdc`.

- `evidence.py`: how often faults harmed training in studies, and how often checks found them.
  `published.json` holds those figures for our published studies.
- `risk.py`: combines that evidence with the signature database and a design's sizes.
"""
