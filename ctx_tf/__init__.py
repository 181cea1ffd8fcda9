"""An object detector that uses person context and local scene context."""
