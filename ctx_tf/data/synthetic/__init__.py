"""Generated scenes in which only context tells some classes apart."""
