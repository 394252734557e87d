"""The fourth objective, `sdc`: a design's risk of silent corruption that harms training.

- `evidence`: what studies measured, namely how often faults do harm and how often checks find them.
  `published.json` holds those figures for our published studies.
- `risk`: combines that evidence with the signature database and a design's sizes.
"""
