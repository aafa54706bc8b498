"""Read any form of X as batches of tensors or raw images, and preprocess the images."""
