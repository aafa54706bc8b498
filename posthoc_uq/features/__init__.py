"""Feature extraction: backbones, the cache, workers, class mapping and linear probes."""
