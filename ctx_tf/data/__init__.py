"""The dataset record, its readers and the input pipeline."""
