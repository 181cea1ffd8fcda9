"""The predictor and the SavedModel export."""
