"""The OOD scores, one per module. Higher means more likely out-of-distribution."""
