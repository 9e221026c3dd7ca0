"""Plumbing that all the packages share."""
