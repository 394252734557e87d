"""What the stages share: errors, number formats, seeds, files, tables and progress."""
