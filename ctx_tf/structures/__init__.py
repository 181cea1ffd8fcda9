"""The typed records that packages pass to each other."""
