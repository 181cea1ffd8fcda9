"""`ctx-tf benchmark`. docs/speed.md gives the method of each row."""
