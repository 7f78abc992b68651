"""Statistical estimators that the probe and several attacks share."""
