"""Validation, linear algebra, devices, hashing, files and exceptions."""
