"""What users write: the markers, and a `Kind` for each statistic."""
