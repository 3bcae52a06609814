"""Confidence bounds, certificates and paired tests, as pure array functions."""
